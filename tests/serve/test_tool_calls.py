import pytest
import transformers

from spec_jax.serve.choices import CallFinder
from spec_jax.text.chat import ChatTemplate
from spec_jax.text.tokenizer_files import find_tokenizer
from spec_jax.text.tools import LLAMA_3, QWEN, Call

TAGGED = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
BARE = '{"name": "add", "parameters": {"a": 1}}'
ADD = Call("add", {"a": 1})
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums."}}]
CALLED = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@pytest.mark.parametrize("size", [1, 4, 1000])
@pytest.mark.parametrize(
    "form, text, content, calls",
    [
        (QWEN, f"Let me see.\n{TAGGED}\n{TAGGED}", "Let me see.", [ADD, ADD]),
        (QWEN, TAGGED.removesuffix("</tool_call>"), "", [ADD]),
        (QWEN, TAGGED[:30], None, []),
        (QWEN, TAGGED.replace("add", "another"), None, []),
        (QWEN, "a <tool b \n", None, []),
        (LLAMA_3, f" {BARE}; {BARE}", "", [ADD, ADD]),
        (LLAMA_3, f"Like {BARE}", None, []),
        (LLAMA_3, '{"name": "Ann"}', None, []),
        (LLAMA_3, '{"name": ["add"]} [1]', None, []),
    ],
)
def test_calls_are_found_however_the_text_arrives(form, text, content, calls, size):
    finder = CallFinder(form, ["add"])
    passed = "".join(finder.add(text[at : at + size]) for at in range(0, len(text), size))
    held, found = finder.finish()
    assert (passed + held, found) == (text if content is None else content, calls)


def test_tools_reach_a_template_that_knows_them():
    source = (
        "{{ tools[0].function.name }} {{ messages[0].tool_calls[0].function.arguments.a }} {{ x }}"
    )
    template = ChatTemplate("own", {"chat_template": source})
    said = [{"role": "assistant", "tool_calls": [CALLED]}]
    assert (template.render(said, TOOLS, {"x": 5}), template.call_format) == ("add 1 5", LLAMA_3)


def test_they_are_written_out_for_a_template_that_does_not():
    source = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    template = ChatTemplate("own", {"chat_template": source})
    said = [{"role": "assistant", "tool_calls": [CALLED]}, {"role": "tool", "content": "1"}]
    text = template.render(said, TOOLS)
    assert text.startswith("[system]") and "Sums." in text and template.call_format == QWEN
    assert text.endswith(f"[assistant] {TAGGED}[tool] 1")


def test_a_template_named_tool_use_is_for_chats_with_tools(tmp_path):
    tokenizer = transformers.GPT2Tokenizer({"a": 0, "<|endoftext|>": 1}, [])
    tokenizer.chat_template = {"default": "plain", "tool_use": "<tool_call>{{ tools | length }}"}
    tokenizer.save_pretrained(tmp_path)
    for source in (tokenizer, tmp_path):
        template = ChatTemplate("own", find_tokenizer(source, "gpt2").settings)
        assert (template.render("a"), template.render("a", TOOLS)) == ("plain", "<tool_call>1")
        assert template.call_format == QWEN
