import pytest

from keepline.filtering.tables.profiles import language_of

GERMAN = "Der Stadtrat hat am Montag beschlossen, die alte Brücke über den Fluss im nächsten Jahr zu erneuern. "


@pytest.mark.parametrize(
    "text, language",
    [
        ("The council decided on Monday to rebuild the old bridge over the river next year.", "English"),
        (GERMAN, "German"),
        ("市議会は月曜日、川に架かる古い橋を来年建て替えることを決めました。", "Japanese"),
        ("Городской совет в понедельник решил перестроить старый мост через реку в следующем году.", "Russian"),
        (f"\x00\x1f{GERMAN}\uffff", "German"),
        ("Home About Contact Us " * 45 + GERMAN * 10 + "Terms of use and privacy " * 40, "German"),
        ("", "Unknown"),
        ("ok", "Unknown"),
        ("12 345 | 6.78 | 90\n" * 20, "Unknown"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_language_is_named_in_english_and_no_language_is_unknown(text, language):
    assert language_of(text) == language
