import pytest

from spec_jax.documents.markup import find_markup
from spec_jax.documents.masks import Masked


def attempts(text, lacking=""):
    return list(Masked(text, lambda _: lacking).attempts())


@pytest.mark.parametrize(
    "markup",
    [
        *("{name}", "{}", "{0:.2f}", "{{ user.name }}", "${HOME}", "$HOME", "%{n}", "%PATH%"),
        *("%s", "%1$s", "%(n)d", "%.2f", "%@", "%1", "&amp;", "\\n", "`a b`", "--dry_run=1"),
        *(
            "https://example.org/a_(b)?c=1#d",
            "www.example.org",
            "a.b@example.org",
            "src/my_file.py",
        ),
        *('<a href="x y">', "</a>", "<br/>", "{\\an8}", "<code>a b</code>", "10²", "👍🏽"),
        *("/usr/bin/env", "~/a.txt", "C:\\Users\\me"),
        "{n, plural, one {# file} other {# files}}",
    ],
)
def test_what_is_markup(markup):
    text = f"Take {markup}. Then go."
    assert [text[a:b] for a, b, _ in find_markup(text)] == [markup]


def test_what_is_not():
    assert not find_markup(
        "50% of 3 < 4 and 5 > 2 cost $5 * 2, a 20%-share [sic] -- R&D and/or it."
    )


@pytest.mark.parametrize(
    "source, shown, answer, restored",
    [
        ("{a} met %s.", "X1 met X2.", "X2 traf X1.", "%s traf {a}."),
        ("{a} met %s.", "X1 met X2.", "X1 traf X1.", None),
        ("{a} met %s.", "X1 met X2.", "X1 traf X2 X3.", None),
        ("<b>Go home.</b> 😀", "Go home.", "Geh.", "<b>Geh.</b> 😀"),
        ("Go <b>home</b> now.", 'Go "home" now.', "Geh « heim » nun.", "Geh <b>heim</b> nun."),
        ("Go <b>home</b> now.", 'Go "home" now.', 'Geh heim "" nun.', None),
        ('"Go" <b>home</b>.', '"Go" X1 home X2.', "Geh X1 heim X2.", "Geh <b>heim</b>."),
        ('"Go" <b>home</b>.', '"Go" X1 home X2.', "Geh X2 heim X1.", None),
        ("The X1 has %dMB.", "The X1 has _1_ MB.", "Der X1 hat _1_ MB.", "Der X1 hat %dMB."),
        ("Page <b>%d/%d</b>", "Page X1", "Seite X1", "Seite <b>%d/%d</b>"),
        ("The www.a.org site", "The X1 site", "Die X1-Seite", "Die www.a.org Seite"),
        ("Ask Muñoz.", "Ask X1.", "Frag X1.", "Frag Muñoz."),
    ],
)
def test_markup_comes_back_or_the_attempt_fails(source, shown, answer, restored):
    first = attempts(source, "ñ")[0]
    assert (first.texts, first.restore([answer])) == ([shown], restored)


def test_the_last_attempt_cannot_lose_any():
    last = attempts("{a} met <b>them</b> today.")[-1]
    assert last.in_pieces and last.texts == ["met", "them", "today."]
    assert last.restore(["traf", "sie", "heute."]) == "{a} traf <b>sie</b> heute."
