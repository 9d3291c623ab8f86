"""The tokenizer and chat templates against transformers."""

import importlib.util
import json
from pathlib import Path

import pytest
import transformers

from sennit.models import Tokenizer

TEXT = "Grüße, 世界 🧵! --a <b> 12345"
SCHEMA = {
    "type": "object",
    "properties": {
        "zone": {"type": "string", "description": "A 'city' <or> \"région\"", "enum": ["a", "b"]},
        "days": {"type": "number", "description": "How many", "default": 1.5},
    },
    "required": ["zone"],
}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "Ä", "parameters": SCHEMA}}
]
ARGUMENTS = {"zone": "Köln", "days": 1e-05, "more": [True, None, {"a": 2.0}], "all": False}
CALL = {"id": "call00001", "type": "function", "function": {"name": "rain", "arguments": ARGUMENTS}}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f" {TEXT}\n"}]
ANSWERED = [*ASKED[1:], {"role": "assistant", "content": "<think>\nHm\n</think>\n\nYes"}, ASKED[1]]
CALLED = [
    *ASKED,
    {"role": "assistant", "content": "", "reasoning_content": "So", "tool_calls": [CALL]},
    {"role": "tool", "name": "rain", "tool_call_id": "call00001", "content": "wet"},
    {"role": "assistant", "content": "It rains."},
]
CHATS = [
    (ASKED, {"add_generation_prompt": True}),
    (ANSWERED, {"add_generation_prompt": True, "enable_thinking": False}),
    (CALLED, {"tools": TOOLS, "enable_thinking": True}),
]


@pytest.fixture(scope="module")
def theirs():
    """Qwen's own pipeline over single bytes and a few merges, so that tokens split characters."""
    tokenizer = transformers.Qwen3_5Tokenizer().train_new_from_iterator(["and so on " * 3], 270)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    return tokenizer


@pytest.fixture
def ours(theirs, tmp_path):
    def with_template(template=None):
        theirs.chat_template = template
        theirs.save_pretrained(tmp_path)
        return Tokenizer(tmp_path)

    return with_template


def test_tokens_and_text_equal_transformers(ours, theirs):
    tokenizer, ids = ours(), theirs.encode(TEXT + "<s>")
    assert tokenizer.encode(TEXT + "<s>") == ids
    assert tokenizer.decode(ids) == TEXT + "<s>"


@pytest.mark.parametrize("config", [{"vocab_size": 400}, {"text_config": {"vocab_size": 400}}])
def test_only_ids_that_pad_the_models_vocabulary_have_no_text(ours, tmp_path, config):
    with pytest.raises(ValueError, match="token 399 is outside the vocabulary"):
        ours().decode([399])
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = ours()
    ids = [399, *tokenizer.encode("so")]
    for decode in tokenizer.decode, tokenizer.decode_stream:
        assert "".join(decode(ids)) == "so"
        with pytest.raises(ValueError, match="token 400 is outside the vocabulary"):
            "".join(decode([400]))


def test_streamed_text_never_splits_a_character(ours):
    tokenizer = ours()
    ids = tokenizer.encode(TEXT)
    pieces = list(tokenizer.decode_stream(ids))
    assert "".join(pieces) == TEXT
    assert 10 < len(pieces) < len(ids)
    for end in range(len(ids)):
        assert "".join(tokenizer.decode_stream(ids[:end])) == tokenizer.decode(ids[:end])


def test_the_templates_of_released_models_give_the_text_of_transformers(ours, theirs):
    """TRL ships some hundreds. One that transformers refuses for a conversation proves nothing."""
    trl = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    differing, compared = [], 0
    paths = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
    for path in (path for path in paths if "_v" not in path.stem):
        tokenizer = ours(path.read_text(encoding="utf-8"))
        for index, (messages, options) in enumerate(CHATS):
            try:
                want = theirs.apply_chat_template(messages, tokenize=False, **options)
            except Exception:
                continue
            compared += 1
            if tokenizer.apply_chat_template(messages, **options) != want:
                differing.append((path.stem, index))
    assert not differing
    assert compared > 100


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{{ eos_token }}{{ documents }}{{ mood }}{{ enable_thinking is defined }}",
        "{{ messages|tojson }}{{ tools|tojson(indent=2, sort_keys=true) }}"
        "{{ []|tojson(indent=1) }}",
        "{{ messages|tojson(ensure_ascii=true, separators=(',', ':')) }}"
        "{{ '\x7f\x01'|tojson(true) }}",
        "{{ messages[2].tool_calls }} {{ 1e16 }} {{ 1e-5|string }} {{ none }} {{ 2 > 1 }}",
        "{% for x in [none, true, 1, 'a', [], {}, nothing] %}{{ x is iterable }}{{ x is sequence }}"
        "{{ x is number }}{{ x is mapping }}{{ x is string }}{% endfor %}",
        "{% set a = 1 %}\r\n  {%- generation %}\r\n{% set a = 2 %}x {% endgeneration -%} {{ a }}\n",
        "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}"
        "{{ m.content.strip().split(',')[-1][::-1] }}{{ m.content|length }}{% endfor %}",
        "{{ strftime_now('%Y %b %B') }}",
    ],
)
def test_a_template_sees_what_it_sees_in_transformers(ours, theirs, template):
    tokenizer, options = ours(template), {"tools": TOOLS, "mood": "calm"}
    messages = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in CALLED]
    want = theirs.apply_chat_template(messages, tokenize=False, **options)
    assert tokenizer.apply_chat_template(messages, **options) == want
    assert tokenizer.encode_chat(messages, **options) == theirs.encode(want)


@pytest.mark.parametrize("in_config", [False, True])
def test_a_template_for_tools_is_taken_only_with_tools(ours, tmp_path, in_config):
    templates, path = {"default": "plain", "tool_use": "tools"}, tmp_path / "tokenizer_config.json"
    ours(None if in_config else templates)
    if in_config:
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": listed}))
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.apply_chat_template(ASKED, tools=t) for t in (None, [])] == ["plain", "tools"]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, ASKED, "no chat_template.jinja"),
        ("{{ raise_exception('No system, please') }}", ASKED, "template.jinja.*No system, please"),
        ("{% if %}", ASKED, "template.jinja.*syntax error"),
        ("{% for _ in range(99999) %}{{ 'a' * 9999999 and '' }}{% endfor %}", ASKED, "fuel"),
        ("a", [], "messages is empty"),
        ("a", ["hello"], r"messages\[0\] is \"hello\": expected an object"),
    ],
)
def test_a_conversation_that_has_no_text_is_an_error(ours, template, messages, message):
    with pytest.raises(ValueError, match=message):
        ours(template).apply_chat_template(messages)
