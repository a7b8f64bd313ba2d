"""OpenAI's API through the real `openai` client, compared with the Python API."""

import json

import jsonschema
import openai
import pydantic
import pytest
from checkpoints import CITY, WEATHER
from serving import HELLO, Server

import moekit

SEEDED = {"max_tokens": 12, "seed": 3, "temperature": 1}
THINK_END_ID = 32001


@pytest.fixture(scope="module")
def server(reasoner):
    with Server(reasoner.folder, "--expert-metrics") as server:
        yield server


@pytest.fixture(scope="module")
def llm(reasoner):
    return moekit.load(reasoner.folder)


def test_chat(server, llm):
    response = server.chat(logprobs=True, top_logprobs=2, **SEEDED)
    expected = llm.chat(HELLO, logprobs=2, **SEEDED)
    openai.types.chat.ChatCompletion.model_validate(response.to_dict())
    (choice,) = response.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    for entry, reference in zip(choice.logprobs.content, expected.logprobs, strict=True):
        assert bytes(entry.bytes) == llm.tokenizer.token_bytes(reference.token_id)
        assert entry.logprob == reference.logprob
        assert [other.logprob for other in entry.top_logprobs] == list(reference.top.values())
    usage = server.chat(max_completion_tokens=3).usage
    assert usage.prompt_tokens == expected.prompt_tokens
    assert usage.completion_tokens == 3
    assert usage.total_tokens == expected.prompt_tokens + 3
    # The prefix cache matches whole messages, which leaves the generation prompt to compute.
    ids = llm.input_processor.encode_chat(HELLO)
    assert usage.prompt_tokens_details.cached_tokens == ids.index(llm.tokenizer.eos_id) + 1


def test_streams_join_to_the_whole(server, llm):
    chunks = list(server.chat(n=3, stream=True, stream_options={"include_usage": True}, **SEEDED))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 36)
    for index, whole in enumerate(server.chat(n=3, **SEEDED).choices):
        entries = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert (entries[0].delta.role, entries[-1].finish_reason) == ("assistant", "length")
        text = "".join(choice.delta.content or "" for choice in entries)
        assert text == whole.message.content == llm.chat(HELLO, **SEEDED | {"seed": 3 + index}).text


def test_forms_of_a_prompt(server, llm):
    ids = llm.input_processor.encode_prompt("Hello")
    texts = [llm.generate(prompt, **SEEDED).text for prompt in ("Hello", "Bye")]
    for prompt, expected in (
        (ids, texts[:1]),
        ([ids, ids], texts[:1] * 2),
        (["Hello", "Bye"], texts),
    ):
        assert [choice.text for choice in server.complete(prompt, **SEEDED).choices] == expected
    assert "".join(c.choices[0].text for c in server.complete(stream=True, **SEEDED)) == texts[0]
    assert server.complete(seed=0).usage.completion_tokens == 16


def test_stop_and_logit_bias(server, llm):
    text = server.complete(**SEEDED).choices[0].text
    (stopped,) = server.complete(stop=["never", text[14:22]], **SEEDED).choices
    assert (stopped.text, stopped.finish_reason) == (text[:14], "stop")
    bias = {str(llm.tokenizer.token_to_id("▁the")): 100}
    assert server.complete(max_tokens=3, logit_bias=bias).choices[0].text == " the the the"


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(server, llm, max_tokens):
    prompt = "One two 🦜"
    ids = llm.input_processor.encode_prompt(prompt)
    response = server.complete(prompt, echo=True, logprobs=1, max_tokens=max_tokens, seed=0)
    (choice,) = response.choices
    expected = llm.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    generated = llm.generate(prompt, max_tokens=max_tokens, seed=0).text if max_tokens else ""
    assert choice.text == prompt + generated
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.text_offset[:4] == [0, 0, 3, 7]
    assert choice.logprobs.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=1e-5)
    assert len(choice.logprobs.tokens) == len(ids) + max_tokens
    assert choice.finish_reason == "length"


def test_structured_output(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    no_reasoning = {"model": "any", "messages": HELLO, "seed": 0, "reasoning_effort": "none"}
    parsed = server.client.chat.completions.parse(response_format=Verdict, **no_reasoning)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    start = server.chat(response_format={"type": "json_object"}, reasoning_effort="none", **SEEDED)
    assert start.choices[0].message.content.startswith("{")


def test_reasoning_has_its_own_field(server):
    options = {"seed": 1, "temperature": 1, "logit_bias": {THINK_END_ID: 8}}
    options["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "city", "schema": CITY},
    }
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    message = server.chat(**options).choices[0].message
    jsonschema.validate(json.loads(message.content), CITY)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in server.chat(stream=True, **options)]
    reasoning = "".join(delta.get("reasoning_content", "") for delta in deltas)
    assert reasoning == message.reasoning_content != ""


def test_a_round_trip_with_a_tool(server, llm):
    options = {"tools": [WEATHER], "tool_choice": "required", "seed": 0, "reasoning_effort": "none"}
    (whole,) = server.chat(**options).choices
    with server.client.chat.completions.stream(model="any", messages=HELLO, **options) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert whole.message.content is None
    assert [(c.function.name, c.function.arguments) for c in streamed.message.tool_calls] == [
        (c.function.name, c.function.arguments) for c in whole.message.tool_calls
    ]
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Rain"} for c in whole.message.tool_calls
    ]
    response = server.chat([*HELLO, whole.message, *results], tools=[WEATHER], **SEEDED)
    expected = llm.chat([*HELLO, whole.message.to_dict(), *results], tools=[WEATHER], **SEEDED)
    assert response.choices[0].message.content == expected.text


def test_routing_control(server, llm):
    routing = {"experts_per_token": 3, "disabled_experts": {1: [0, 7]}, "return_experts": True}
    expected = llm.chat(HELLO, **SEEDED, **routing).experts
    whole = server.chat(extra_body=routing, **SEEDED).choices[0].experts
    chunks = [
        chunk.choices[0].to_dict()
        for chunk in server.chat(stream=True, extra_body=routing, **SEEDED)
    ]
    assert [entry for chunk in chunks for entry in chunk.get("experts", [])] == whole
    assert [entry["layers"] for entry in whole] == expected


def test_models_health_and_metrics(server, reasoner):
    assert [model.id for model in server.client.models.list()] == [str(reasoner.folder)]
    assert server.client.models.retrieve("gpt-4").id == str(reasoner.folder)
    assert server.http.get("/health").json() == {"status": "ok"}
    watched = [
        ("moekit_expert_tokens_total", {"layer": "0"}),
        ("moekit_tokens_total", {"kind": "generated"}),
        ("moekit_first_token_seconds_count", {}),
    ]
    before = [server.metric(name, **labels) for name, labels in watched]
    server.complete([9, 8, 7], extra_body={"speculate": False}, **SEEDED)
    after = [server.metric(name, **labels) for name, labels in watched]
    growth = [new - old for new, old in zip(after, before, strict=True)]
    assert growth == [2 * (3 + 11), 12, 1]


YES = {"enum": ["yes"]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"structured_outputs": {"choice": ["yes"]}}, "yes"),
        ({"structured_outputs": {"regex": "y[e]s", "disable_any_whitespace": False}}, "yes"),
        ({"structured_outputs": {"grammar": 'root ::= "yes"'}}, "yes"),
        ({"structured_outputs": {"json": YES}}, '"yes"'),
        ({"structured_outputs": {"json": json.dumps(YES)}}, '"yes"'),
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_regex": "yes"}, "yes"),
        ({"guided_grammar": 'root ::= "yes"'}, "yes"),
        ({"guided_json": YES}, '"yes"'),
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"json_schema": YES, "grammar": ""}, '"yes"'),
        ({"response_format": {"type": "json_object", "schema": YES}}, '"yes"'),
    ],
)
def test_other_servers_structured_outputs(server, fields, expected):
    chat = server.chat(extra_body=fields | {"enable_thinking": False}).choices[0].message.content
    assert chat == server.complete(extra_body=fields).choices[0].text == expected


def test_fields_that_shape_the_prompt_and_the_length(server, llm):
    open_conversation = [*HELLO, {"role": "assistant", "content": "My pick is"}]
    for fields in ({"continue_final_message": True}, {"min_tokens": 12}):
        options = SEEDED | {"logit_bias": {2: 9}}
        response = server.chat(open_conversation, extra_body=fields, **options)
        expected = llm.chat(open_conversation, **fields, **options)
        assert response.choices[0].message.content == expected.text
        assert response.usage.total_tokens == expected.prompt_tokens + len(expected.token_ids)


def test_llama_cpps_minus_one_means_no_limit_and_no_seed(server):
    options = {"max_tokens": -1, "seed": -1, "extra_body": {"ignore_eos": True}}
    first, second = (server.complete([5] * 2000, **options) for _ in range(2))
    assert first.usage.completion_tokens == 49
    assert first.choices[0].text != second.choices[0].text


def test_fields_that_change_nothing_are_accepted(server):
    fields = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "bad_words": [], "n_keep": 0}
    fields |= {"best_of": 1, "use_beam_search": False, "priority": 1, "request_id": "a", "lora": []}
    fields |= {"add_generation_prompt": True, "timings_per_token": True, "my_trace": "a"}
    fields |= {"prediction": {"type": "content", "content": "a"}, "id_slot": -1, "session_id": "a"}
    fields |= {"prompt_cache_retention": "24h", "prompt_cache_options": {}, "promptCacheKey": "a"}
    fields |= {"usage": {"include": True}, "keep_alive": 5, "return_progress": True}
    fields |= {"extra_body": {}, "stop_sequences": [], "repeat_last_n": 64, "do_sample": True}
    plain, padded = (server.chat(extra_body=each, **SEEDED).choices for each in ({}, fields))
    assert plain == padded


DEEP_TOOL_CALL = {"function": {"name": "f", "arguments": "[" * 700 + "]" * 700}}
HUGE_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 2**18}}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": []}, "list of messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, "context holds 2,048"),
        ({"messages": [{"role": "usr", "content": "Hi"}]}, "A role is 'usr'"),
        ({"messages": [{"role": "assistant", "tool_calls": [DEEP_TOOL_CALL]}]}, "nests too deeply"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": "hot"}, "temperature: Input should be a valid number"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"n": 129}, "less than or equal to 128"),
        ({"stop": ["a"] * 17}, "at most 16"),
        ({"stop": "a" * 257}, "at most 256"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"5": 101}}, "-100 to 100"),
        ({"response_format": HUGE_FORMAT}, "limit is 262,144"),
        ({"response_format": {"type": "json_schema"}}, "Add one"),
        ({"disable_experts": [1]}, "Did you mean disabled_experts"),
        ({"web_search_options": {}}, "not supported"),
        ({"max_new_tokens": 5}, "Did you mean max_tokens"),
        ({"functions": [{"name": "f"}]}, "not supported"),
        ({"maxTokens": 5}, "Did you mean max_tokens"),
        ({"stop_sequences": ["a"]}, "Did you mean stop"),
        ({"system": "Be brief."}, "Did you mean messages"),
        ({"template_options": {"a": 1}}, "Did you mean chat_template_kwargs"),
        ({"bad_words": ["a"]}, "bad_words is not supported"),
        ({"typicalP": 0.5}, "typicalP is not supported"),
        ({"options": {"num_predict": 1}}, "to the top level"),
        ({"repeat_last_n": 64, "repetition_penalty": 1.1}, "repeat_last_n is not supported"),
        ({"thinking": {"type": "enabled"}, "think": False}, "two different values"),
        ({"mirostat": 2}, "mirostat is not supported"),
        ({"prompt_logprobs": 0}, "prompt_logprobs is not supported"),
        ({f"extra{n}": n for n in range(100)} | {"typical_p": 0.5}, "over 100 unknown fields"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"echo": True}, "echo needs a plain prompt"),
        ({"prompt": "a"}, "is a field of /v1/completions"),
        ({"add_special_tokens": True}, "cannot be changed"),
        ({"documents": [{"text": "a"}]}, "does not read documents"),
        ({"reasoning_effort": "high"}, "does not read reasoning_effort"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structural_tag is not supported"),
        ({"structured_outputs": {"regexp": "a"}}, "regexp is not supported"),
        ({"response_format": {"type": "text", "schema": {}}}, "a schema too many"),
        ({"guided_regex": "a", "grammar": 'root ::= "b"'}, "more than one structured output"),
        ({"grammar": "#" * 2**18}, "limit is 262,144"),
        ({"cache_salt": ""}, "at least 1 character"),
        ({"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 500}, "over 1,048,576"),
        ({"metadata": [0] * 2**20}, "commas and brackets"),
    ],
)
def test_bad_requests(server, body, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        server.chat(extra_body=body, stream=True)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}


def test_bad_bodies_and_paths(server):
    def status(path="/v1/completions", **request):
        response = server.http.post(path, **request)
        assert response.json()["error"]["type"] == "invalid_request_error"
        return response.status_code

    for content in (b"", b"{", b"[]", b"\xff", b"[" * 10**5, rb'{"prompt": "\ud800"}'):
        assert status(content=content) == 400
    assert status(json={"prompt": ["a"] * 65, "n": 2}) == 400
    assert (status("/v1/embeddings"), status("/health")) == (404, 405)
    assert server.http.post(
        "/v1/completions", json={"prompt": "a", "user": "b", "store": True}
    ).is_success
