import random
import unicodedata

import pytest
from samples import ids_by_tier, read_jsonl, write_jsonl

import keepline
from keepline import InputError
from keepline.filtering.text import ngrams

NOTICE = "This site stores small files on your device so that we can remember your settings between visits."


def prose(seed, words, letters="abcdefghijklmnopqrstuvwxyz", gap=" "):
    generator = random.Random(seed)
    return gap.join("".join(generator.choices(letters, k=generator.randint(2, 6))) for _ in range(words))


@pytest.fixture
def removed(config, tmp_path):
    """The ids, of the given documents among ten others, that an evaluation of the given records takes out."""

    def export(items, **texts):
        texts |= {f"other{n}": prose(f"other{n}", 40) for n in range(10)}
        write_jsonl(tmp_path / "c.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
        config.update(corpus=str(tmp_path / "c.jsonl"), eval={"set": str(write_jsonl(tmp_path / "e.jsonl", items))})
        done = keepline.export(config, "export.threshold=100%")
        assert done.manifest["tiers"]["kept"]["tokens"] == keepline.plan(config).all_arms[0].unique_tokens
        return ids_by_tier(done).get("overlap", set())

    return export


def test_a_question_is_matched_by_its_own_words(removed):
    choices = {"text": ["the moon", "a comet"], "label": ["A", "B"]}
    items = [
        {"question": "What pulls the tides across our oceans?", "choices": choices, "answerKey": "A"},
        {
            "question": "Which of the following is an example of a natural satellite?",
            "choices": choices,
            "answerKey": "A",
        },
    ]
    stock = {f"quiz{n}": f"Which of the following is an example of {prose(n, 9)}?" for n in range(4)}
    assert removed(
        items,
        card="Cards. What pulls the tides across our oceans? The Moon. Next.",
        exam="3) WHAT pulls the tides across our oceans\n(a) a comet\n(b) the moon",
        partly="Nobody knew what pulls the tides across the bay.",
        **stock,
    ) == {"card", "exam"}


def test_a_prompts_labels_and_very_short_items(removed):
    items = [{"query": "Question: Why do owls hunt by night?\nAnswer:", "choices": ["to hide", "no"], "gold": 0}]
    assert removed(items, leak="Why do owls hunt by night? Nobody knows.") == {"leak"}
    items = [{"sentence_good": "Owls hunt mice.", "sentence_bad": "Owls hunts mice."}]
    assert removed(items, same="owls hunt mice", longer=f"{prose(1, 20)} owls hunt mice {prose(2, 20)}") == {"same"}


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKD"])
def test_any_normal_form(removed, form):
    text = prose(0, 30, "áéíõüñçﬁ한국어")
    assert removed([{"text": text}], leak=f"Before. {unicodedata.normalize(form, text)} After.") == {"leak"}


@pytest.mark.parametrize("first", [0x0E01, 0x0E94, 0x1000, 0x1780, 0x3041, 0x4E00], ids=hex)
def test_scripts_without_spaces(removed, first):
    letters = "".join(chr(first + n) for n in (0, 1, 2, 3, 5, 6, 7))
    item, before, after = (prose(seed, 50, letters, "") for seed in range(3))
    texts = {"inside": before + item + after, "quoted": before + item[40:110], "phrase": after + item[:14]}
    assert removed([{"text": item}], **texts) == {"inside", "quoted"}


def test_boilerplate_removes_nothing_but_a_rare_run_does(removed):
    item = prose(0, 60)
    pages = {f"page{n}": f"{prose(n + 1, 30)} {item.split()[-1] * (n == 0)}. {NOTICE}" for n in range(5)}
    quotes = {f"{n} words": f"{prose(n, 9)} {' '.join(item.split()[10 : 10 + n])} {prose(n + 50, 9)}" for n in (12, 13)}
    assert removed([{"text": f"{item}. {NOTICE}"}], **pages, **quotes) == {"13 words"}


@pytest.mark.parametrize(("words", "copied"), [(12, 12), (60, 40), (5000, 400)])
def test_most_of_an_item_goes_however_often_it_was_copied(removed, words, copied):
    item = prose(0, words)
    copies = {
        f"copy{n}": f"{prose(n + 1, 20)} {' '.join(item.split()[:copied])} {prose(n + 99, 20)}" for n in range(30)
    }
    assert removed([{"text": item}], **copies) == set(copies)


def test_an_evaluation_that_copies_the_whole_corpus_is_named(config, documents, tmp_path):
    with pytest.raises(InputError, match="every document in .* overlaps an evaluation"):
        keepline.plan(config, f"eval.a={write_jsonl(tmp_path / 'copy.jsonl', documents)}")


def test_an_evaluation_among_the_corpus_files_is_passed_over_and_named(config, tmp_path):
    held = write_jsonl(tmp_path / "data" / "held.jsonl", [{"text": f"Line {n}"} for n in range(3)])
    manifest = keepline.export(config, "export.threshold=100%", f"eval.a={held}").manifest
    assert (manifest["records"], manifest["passed_over"]) == (300, {"held.jsonl": "an evaluation set"})


def test_what_a_study_trained_against_stays_out_of_its_export(runnable, launched, untracked, held_out, tmp_path):
    write_jsonl(tmp_path / "data" / "c.jsonl", [read_jsonl(held_out)[0] | {"id": "leak", "quality": 9}])
    outcome = keepline.run(runnable)
    for changes in (["eval=null"], ["eval=null", "export.threshold=100%"]):
        export = keepline.export(runnable, *changes)
        assert "leak" in ids_by_tier(export)["overlap"]
    assert export.manifest["tiers"]["kept"]["tokens"] == outcome.plan.all_arms[0].unique_tokens


def test_text_is_found_anywhere_in_a_document_that_is_taken_in_pieces(config, tmp_path, monkeypatch):
    monkeypatch.setattr(ngrams, "PIECE_CHARS", 500)
    monkeypatch.setattr(ngrams, "OVERLAP_CHARS", 200)
    generator = random.Random(0)

    def words(count):
        return " ".join(f"w{generator.getrandbits(24)}" for _ in range(count))

    items = [words(14) for _ in range(60)]
    texts = [f"{words(2 * at)} {item} {words(50)}" for at, item in enumerate(items)] + [words(300), words(3)]
    config["corpus"] = {"path": str(write_jsonl(tmp_path / "long.jsonl", [{"text": text} for text in texts]))}
    config["eval"] = {"held": str(write_jsonl(tmp_path / "held.jsonl", [{"text": " . ".join(items)}]))}
    assert keepline.plan(config).counts["overlap"] == len(items)
