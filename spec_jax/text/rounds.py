"""What each round of an answer did, drawn as in Figure 1 of Leviathan et al."""

import codecs
import html
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spec_jax.text.token_bytes import TokenBytes

CONTEXT = 48  # The characters of earlier text that a round's line shows.


class Style(NamedTuple):
    meaning: str
    colour: str
    terminal: str  # An ANSI code.
    brackets: str  # For a terminal with no colours.


STYLES = {
    "earlier": Style("", "#6e7781", "2", ""),
    "accepted": Style("accepted guesses", "#1a7f37", "32", "()"),
    "rejected": Style("rejected guess", "#cf222e", "31;9", "[]"),
    "own": Style("the target's own token", "#0550ae", "1;34", "{}"),
}
Line = list[tuple[str, str]]  # Pieces of text, each after the name of its style.
LEGEND: Line = [(name, f" {style.meaning}") for name, style in STYLES.items() if style.meaning]


class RoundText(NamedTuple):
    """One pass of the target. Any of these may be empty."""

    accepted: str
    rejected: str  # The first guess that the target disagreed with.
    own: str  # The target's token: the correction, or else one that follows the last guess.


class Rounds(list[RoundText]):
    """A notebook draws it as it is, and `print` shows it in brackets."""

    @classmethod
    def of(
        cls,
        tokens: Sequence[int],
        sources: Sequence[str],
        rejected: Sequence[int],
        names: TokenBytes,
    ) -> "Rounds":
        """The first two are a result's. `rejected` is as in `Update`, and may be empty."""
        rounds, accepted, spelling = cls(), "", codecs.getincrementaldecoder("utf-8")("replace")
        for place, (token, source) in enumerate(zip(tokens, sources, strict=True)):
            text = spelling.decode(names.shown(token))
            if source == "draft":
                accepted += text
                continue
            guess = names.shown(rejected[place]) if rejected and source == "corrected" else b""
            rounds.append(RoundText(accepted, guess.decode(errors="replace"), text))
            accepted = ""
        if sources and sources[-1] == "draft":
            rounds.append(RoundText(accepted, "", ""))
        return rounds

    def for_terminal(self, colours: bool = True) -> str:
        """A line for each round, and a legend. Without `colours`, brackets mark the parts."""

        def marked(name: str, text: str) -> str:
            style, word = STYLES[name], text.lstrip(" ") or text
            before, after = (
                (f"\033[{style.terminal}m", "\033[0m")
                if colours
                else (style.brackets[:1], style.brackets[1:])
            )
            return f"{text.removesuffix(word)}{before}{word}{after}"

        return "\n".join("".join(marked(*piece) for piece in line) for line in self._lines())

    def as_html(self, stepwise: bool = True) -> str:
        """A line for each round or, if not `stepwise`, one paragraph. The text is escaped."""
        lines = (
            list(self._lines())
            if stepwise
            else [[p for each in self for p in _pieces(each)], LEGEND]
        )
        body = "\n".join(_spans(line, "span", "color") for line in lines)
        return f'<pre style="white-space:pre-wrap;background:#fff;padding:1em">{body}</pre>'

    def as_svg(self) -> str:
        """A picture of the lines, for a page that takes no styles."""
        lines = list(self._lines())
        width = 24 + 8.5 * max(sum(len(text) for _, text in line) for line in lines)
        height, spans = 18 + 22 * len(lines), (_spans(line, "tspan", "fill") for line in lines)
        rows = (
            f'<text x="12" y="{26 + 22 * number}" xml:space="preserve">{each}</text>\n'
            for number, each in enumerate(spans)
        )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
            'font-family="monospace" font-size="14">\n'
            f'<rect width="100%" height="100%" rx="6" fill="#fff"/>\n{"".join(rows)}</svg>\n'
        )

    def _repr_html_(self) -> str:
        return self.as_html()

    def __str__(self) -> str:
        return self.for_terminal(colours=False)

    def _lines(self) -> Iterator[Line]:
        earlier = ""
        for number, each in enumerate(self, 1):
            shown = earlier if len(earlier) <= CONTEXT else f"…{earlier[1 - CONTEXT :]}"
            yield [("earlier", f"{number:>2} {_visible(shown)}"), *_pieces(each)]
            earlier += each.accepted + each.own
        yield [("earlier", "  "), *LEGEND]


def _pieces(texts: RoundText) -> Line:
    return [(name, _visible(text)) for name, text in texts._asdict().items() if text]


def _visible(text: str) -> str:
    """With line breaks and control characters written out, so that a terminal obeys none."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _spans(line: Line, tag: str, colour_property: str) -> str:
    def span(name: str, text: str) -> str:
        extra = {"rejected": ";text-decoration:line-through", "own": ";font-weight:bold"}
        style = f"{colour_property}:{STYLES[name].colour}{extra.get(name, '')}"
        return f'<{tag} style="{style}">{html.escape(text)}</{tag}>'

    return "".join(span(*piece) for piece in line)
