"""All that we ask of transformers for text. Run as a script, it builds a tokenizer.

It imports nothing of spec_jax, so that the script starts without JAX.
"""

import json
import logging
import sys
from pathlib import Path
from typing import Any

ARGUMENTS_FILE, RESULT_FILE = "arguments.json", "result.json"
# What a transformers tokenizer does beyond what its tokenizers object does.
ATTRIBUTES = ("chat_template", "split_special_tokens", "truncation_side")


def import_transformers() -> Any:
    """Imports transformers without its notice that PyTorch is missing, which we do not need."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_wanted)
    try:
        import transformers
    finally:
        logger.removeFilter(is_wanted)
    return transformers


def export(tokenizer: Any) -> tuple[str, dict[str, Any]]:
    """Returns the content and the settings of a `JsonTokenizer` that equals a transformers one."""
    settings = tokenizer.special_tokens_map | {key: getattr(tokenizer, key) for key in ATTRIBUTES}
    return tokenizer.backend_tokenizer.to_str(), settings


def build(folder: Path) -> None:
    """Loads the tokenizer in `folder`, and writes what `export` makes of it to `RESULT_FILE` there.

    The folder's `ARGUMENTS_FILE` holds further arguments for `AutoTokenizer.from_pretrained`.
    """
    arguments = json.loads((folder / ARGUMENTS_FILE).read_bytes())
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True, **arguments
    )
    (folder / RESULT_FILE).write_text(json.dumps(export(tokenizer)))


if __name__ == "__main__":
    # transformers imports PyTorch wherever it is installed, which takes longer than all the rest.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        build(Path(sys.argv[1]))
    except Exception as error:  # The parent reports the last line of stderr.
        cause = str(error).strip().partition("\n")[0]
        sys.exit(f"{type(error).__name__}: {cause}")
