"""The kinds of text that can be translated whole, and how a translation is scored."""

import re
from collections.abc import Sequence

from spec_jax.documents.passages import Document, split_lines
from spec_jax.documents.plain import PlainText
from spec_jax.documents.subtitles import Subtitles, is_subtitles
from spec_jax.errors import InputError

FORMATS = ("text", "markdown", "srt", "vtt")
# sacrebleu's own choices for Japanese and Korean need MeCab, and it has none for the others.
BY_CHARACTER = ("ja", "ko", "th", "lo", "km", "my", "bo")


def read_document(text: str, form: str | None = None, keep_lines: bool = False) -> Document:
    """`form` is one of `FORMATS`. Without it, text is plain unless it begins as subtitles do."""
    if form not in (None, *FORMATS):
        raise InputError(f"format must be one of {', '.join(FORMATS)}, not {form!r:.40}")
    if form in ("srt", "vtt") or (form is None and is_subtitles(text)):
        return Subtitles(text)
    return PlainText(text, keep_lines, is_markdown=form == "markdown")


def aligned(translation: str, reference: str) -> tuple[str, list[str], list[str]]:
    """The smallest unit of which both documents have equally many, and each one's units."""

    def units(text: str) -> dict[str, list[str]]:
        if is_subtitles(text):
            cues = Subtitles(text).cues
            return {"cue": cues, "document": [" ".join(cues)]}
        lines = [line.strip() for line, _ in split_lines(text)]
        found = {
            "line": lines,
            "paragraph": re.split(r"\n\n+", "\n".join(lines)),
            "document": [text],
        }
        return {
            name: [" ".join(each.split()) for each in own if each.strip()]
            for name, own in found.items()
        }

    ours, theirs = units(translation), units(reference)
    unit = next((name for name in ours if len(ours[name]) == len(theirs.get(name, ()))), "document")
    return unit, ours[unit], theirs[unit]


def scores(translations: Sequence[str], references: Sequence[str], language: str) -> str:
    """sacrebleu's corpus BLEU and chrF, as a phrase. `language` is the translations'."""
    import sacrebleu

    tokenizer = "zh" if language in ("zh", "yue") else "char" if language in BY_CHARACTER else "13a"
    bleu = sacrebleu.corpus_bleu(translations, [references], tokenize=tokenizer)
    chrf = sacrebleu.corpus_chrf(translations, [references])
    return f"BLEU {bleu.score:.1f} (tokenizer {tokenizer}), chrF {chrf.score:.1f}"
