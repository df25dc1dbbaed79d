"""Plain text and Markdown: which lines are running text, and which only wrap."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence

import regex

from spec_jax.documents.markup import has_words, without_tags
from spec_jax.documents.passages import Passage, Piece, split_lines, whole_text
from spec_jax.documents.scripts import UNSPACED, space_between, width
from spec_jax.documents.sentences import SENTENCE_END

# Indents and quoting, then the mark of a heading or of a list's item, the text, and what follows.
PARTS = regex.compile(
    r"(?P<indent>[\s\ufeff>]*)"
    r"(?P<mark>(?:\#{1,6}|[-*+\u2013\u2014\u2022\u25e6\u25aa](?:\s+\[[ xX]\])?|\[\^\w+\]:"
    r"|\d{1,3}(?:\.\d+)*[.)]|\(?[a-z]\)|\((?:\d\d?|[ivx]+)\))\s+)?"
    r"(?P<text>.*?)(?P<after>(?:\s+\#+|\s+\{\#[\w-]+\})?\s*)",
    regex.DOTALL,
)
FENCE = regex.compile(r"[\s\ufeff>]*(`{3,}(?!.*`)|~{3,}(?=\w*\s*$))")
# In Markdown: how a block that is not prose begins, and how it ends.
RAW_BLOCKS = {r"\s*<!--": "-->", r"\s*<(pre|script|style)\b": "</(pre|script|style)>"}
FRONT_MATTER = regex.compile(r"\ufeff?---\s*\n[\w-]+:.*?\n---[ \t]*(?=\r?\n|\Z)", regex.DOTALL)
LINK_TARGET = regex.compile(r"\[[^\]^]+\]:\s*\S+(\s+[\"'(].*)?|\[![A-Z]+\]")
CELL_BORDER = regex.compile(r"`[^`]*`(*SKIP)(*FAIL)|(\s*(?<!\\)\|\s*|\s*\t\s*)")
TABLE_RULE = regex.compile(r"\s*\|?(\s*:?-+:?\s*\|)+(\s*:?-+:?)?\s*")
LOWER_CASE = regex.compile(r"[\p{P}\s]*\p{Ll}")
MARK_BY_CHANCE = regex.compile(r"[\u2013\u2014]|\d\d")
HYPHENATED = regex.compile(r"\w[-\u00ad]$")
# Text is wrapped at a width between these. A line is full from this share of the longest on.
NARROWEST, WIDEST, FULL = 40, 140, 0.85
LONGEST_PARAGRAPH = 30  # In lines.


@dataclasses.dataclass
class Line:
    number: int
    before: str  # Kept as it is, like `after`, which has the line's end.
    text: str = ""
    after: str = ""
    indent: str = ""
    mark: str = ""
    is_row: bool = False  # Of a table.

    @property
    def width(self) -> int:
        return width(self.before + self.text)


class PlainText:
    """A `Document`. A paragraph whose lines were wrapped becomes one line.

    Args:
        text: All of it.
        keep_lines: Join no lines.
        is_markdown: Also leave front matter, indented code and comments as they are.
        line: The number of its first line.
    """

    def __init__(
        self, text: str, keep_lines: bool = False, is_markdown: bool = False, line: int = 1
    ) -> None:
        lines = list(_lines(text, is_markdown, line))
        wrapped = set() if keep_lines else _wrapped(lines)
        self._parts: list[str | Passage] = []
        group: list[Line] = []
        for each in lines:
            group.append(each)
            if each.number not in wrapped:
                self._parts += [group[0].before, *_paragraph(group), each.after]
                group = []
        self.passages = [part for part in self._parts if isinstance(part, Passage)]

    def render(self, translations: Iterable[Sequence[Piece]]) -> str:
        rest = iter(translations)
        return "".join(
            part if isinstance(part, str) else whole_text(part, next(rest)) for part in self._parts
        )


def _paragraph(lines: list[Line]) -> Iterator[str | Passage]:
    if lines[0].is_row:
        for index, part in enumerate(CELL_BORDER.split(lines[0].text)):
            yield part if index % 2 or not part else Passage(part, [(0, lines[0].number)])
    elif lines[0].text:
        text, starts = "", []
        for line in lines:
            # Only the translator can tell "inter-national" from "well-known", so the break stays.
            text += "\n" if HYPHENATED.search(text[-2:]) else space_between(text, line.text)
            starts.append((len(text), line.number))
            text += line.mark + line.text if text else line.text
        yield Passage(text, starts)


def _lines(text: str, is_markdown: bool, first: int) -> Iterator[Line]:
    front = FRONT_MATTER.match(text) if is_markdown else None
    front_lines = len(split_lines(front[0])) if front else 0
    lines = split_lines(text)
    closing, in_list, in_table, in_prose = None, False, False, False
    for index, (content, end) in enumerate(lines):
        parts = PARTS.fullmatch(content)
        is_indented = content.expandtabs(4).startswith(" " * 4)
        is_kept = index < front_lines or closing is not None
        if closing is not None:
            closing = None if regex.search(closing, content) else closing
        elif is_markdown and is_indented and not (in_list or in_prose):
            is_kept = True
        elif (fence := FENCE.match(content)) and (is_markdown or fence[1][0] == "`"):
            closing, is_kept = rf"^[\s>]*{fence[1]}+\s*$", True
        elif is_markdown:
            for opening, ending in RAW_BLOCKS.items():
                if regex.match(opening, content) and not regex.search(ending, content):
                    closing, is_kept = ending, True
        if content.strip() and not is_kept:
            in_list = bool(parts["mark"] and "#" not in parts["mark"]) or (
                in_list and (in_prose or content[0].isspace())
            )
        following = lines[index + 1][0] if index + 1 < len(lines) else ""
        in_table = "|" in content and (in_table or bool(TABLE_RULE.fullmatch(following)))
        in_prose = bool(parts["text"]) and not is_kept
        is_rule = not any(map(str.isalnum, parts["text"]))
        if is_kept or is_rule or LINK_TARGET.fullmatch(parts["text"]):
            yield Line(first + index, content + end)
            continue
        indent, mark, own = parts["indent"], parts["mark"] or "", parts["text"]
        is_row = in_table or own.startswith("|") or "\t" in own
        yield Line(first + index, indent + mark, own, parts["after"] + end, indent, mark, is_row)


def _wrapped(lines: list[Line]) -> set[int]:
    """The numbers of the lines that the next line continues.

    A file may as well have a sentence, an item or a paragraph on each line. So a line is joined to
    the next only if it ends within a sentence, or is full in a text that is seen to be wrapped.
    """
    within = set[int]()
    full: dict[int, int] = {}  # How wide each would be with the next word. These may be wrapped.
    for _, group in itertools.groupby(lines, lambda line: bool(line.text)):
        block, unsure, count = list(group), dict[int, int](), len(within)
        longest = max(line.width for line in block)
        has_items = sum(bool(line.mark) for line in block) > len(block) / 4 + 1 or block[0].mark
        # Without blank lines, only a line that is a little short shows where a paragraph ends.
        share = 1 if len(block) > LONGEST_PARAGRAPH else FULL
        for line, following in itertools.pairwise(block):
            if not _may_continue(line, following):
                continue
            word = (following.mark or following.text).split()[0]
            needed = line.width + (2 if UNSPACED.match(word) else 1 + width(word))
            is_full = NARROWEST / 2 <= longest <= WIDEST and needed > share * longest
            is_open = not SENTENCE_END.search(ending := without_tags(line.text))
            goes_on = line.text.split()[1:] and LOWER_CASE.match(without_tags(following.text))
            is_broken = (
                goes_on or HYPHENATED.search(ending) or (is_full and line.width >= NARROWEST)
            )
            if following.mark:  # A dash or a number may just happen to begin a line.
                is_chance = is_open and is_full and ending[-1] != ":" and not has_items
                if is_chance and MARK_BY_CHANCE.match(following.mark):
                    within.add(line.number)
            elif is_open and is_broken:
                within.add(line.number)
            elif is_full:
                unsure[line.number] = needed
        if len(within) - count >= max(len(unsure) / 2, 1):
            within |= unsure.keys()
        else:
            full |= unsure
    if len(within) <= len(full):
        return within
    usual = statistics.median(line.width for line in lines if line.number in within)
    return within | {number for number, needed in full.items() if needed > usual}


def _may_continue(line: Line, following: Line) -> bool:
    if not line.text or line.is_row or following.is_row or "#" in line.mark + following.mark:
        return False
    is_forced = line.text.endswith(("\\", "<br>", "<br/>", "<br />"))
    is_forced |= line.after.startswith("  ") and not LOWER_CASE.match(following.text)
    # A deeper indent after a sentence begins a paragraph, as in a book.
    is_new = len(following.indent) > len(line.before) and SENTENCE_END.search(line.text)
    is_markup = not (has_words(without_tags(line.text)) and without_tags(following.text))
    is_element = line.text.endswith(">") and following.text.startswith("<")
    is_quoted_alike = line.indent.count(">") == following.indent.count(">")
    return is_quoted_alike and not (is_forced or is_new or is_markup or is_element)
