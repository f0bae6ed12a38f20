"""Three sources in which every token shows where it came from, and a trainer whose loss is a known function of that."""

import zlib

import numpy as np
from samples import write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

SIZES, WORDS = {"web": 240, "code": 80, "wiki": 160}, 63


def word(source, number):
    return f"{source}{number}"


def traced_config(tmp_path):
    """A document is one word of its own many times over, so each token shows where it came from. Scores are ranks."""
    words = [word(source, n) for source, count in SIZES.items() for n in range(count)]
    vocab = {name: at for at, name in enumerate([*words, *(f"re{name}" for name in words), "[UNK]"])}
    tokenizer = Tokenizer(models.WordLevel(vocab, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(tmp_path / "words.json"))
    paths = {}
    for source, count in SIZES.items():
        field = "content" if source == "code" else "text"
        records = [
            {"id": word(source, n), field: " ".join([word(source, n)] * WORDS), "rank": n / count} for n in range(count)
        ]
        paths[source] = {"path": str(write_jsonl(tmp_path / f"{source}.jsonl", records)), "text_field": field}
    return {
        "out": str(tmp_path / "study"),
        "corpus": {"path": paths, "weights": {"web": "50%", "code": "30%", "wiki": "20%"}},
        "tokenizer": str(tmp_path / "words.json"),
        "filter": {"score": {"column": "rank"}, "keep": "below", "thresholds": [0.499]},
        "budget": {"params": "37k", "tokens": 40_960},
        "trainer": {"tokenizer": str(tmp_path / "words.json")},
        "audit": {"documents": 0},
    }


def rewrites_of(tmp_path):
    records = [
        {"id": word(source, n), "text": " ".join([f"re{word(source, n)}"] * WORDS)}
        for source, count in SIZES.items()
        for n in range(count)
    ]
    return str(write_jsonl(tmp_path / "rewritten" / "all.jsonl", records))


def judged_by(main, last=0.0, rewritten=0.0):
    """Settings for a trainer that pays `main[source]` for the source's mean rank, `last` for the mean rank in the last
    quarter of its run, and `rewritten` for its share of rewrites."""
    sources = np.repeat(list(SIZES), list(SIZES.values()))
    ranks = np.concatenate([np.arange(count) / count for count in SIZES.values()])

    def train(trial):
        tokens = np.fromfile(trial["token_file"], trial["token_dtype"])
        words = tokens[tokens < len(ranks)]
        loss = 1 + sum(cost * ranks[words[sources[words] == name]].mean() for name, cost in main.items())
        loss += last * ranks[words[-len(words) // 4 :]].mean() + rewritten * (1 - len(words) / len(tokens))
        return {"loss": loss + np.random.default_rng([zlib.crc32(tokens), trial["seed"]]).normal(0, 0.002)}

    return {
        "trainer.function": train,
        "eval": {"loss": {"kind": "reported", "higher_is_better": False}},
        "sweep.map": False,
    }
