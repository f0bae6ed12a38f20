# Public evaluation sets that `keepline init` offers.
wikitext2:
  about: Wikipedia articles
  eval: "hf:Salesforce/wikitext:wikitext-2-raw-v1:test"
lambada:
  about: passages of novels
  eval: {path: "hf:EleutherAI/lambada_openai:en:test", kind: text}
arc_easy:
  about: school science questions
  eval: "hf:allenai/ai2_arc:ARC-Easy:test"
piqa:
  about: everyday physical reasoning
  eval: "hf:baber/piqa::validation"
sst2:
  about: sentiment, by fine-tuning
  eval: {path: "hf:nyu-mll/glue:sst2:validation", train: "hf:nyu-mll/glue:sst2:train"}
