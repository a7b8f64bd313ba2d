"""Isolation between clients: the prefix cache, API keys and admission control."""

import pytest
from commands import refuse
from serving import Server

from moekit.errors import MoekitError
from moekit.server.admission import AdmissionController
from moekit.server.auth import AccessPolicy
from moekit.server.errors import ApiError

KEYS = "first-key", "second-key"
EOS = 2


@pytest.fixture(scope="module")
def server(talker):
    with Server(talker.folder, "--api-key", KEYS[1], key=KEYS[0]) as server:
        yield server


def user(text):
    return [{"role": "user", "content": text}]


def cached_tokens(response):
    return response.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("prefix", ["My PIN is ", "Many words. " * 30 + "My PIN is "])
def test_a_guess_cannot_be_extended_a_token_at_a_time(server, prefix):
    """A request's work, and so its latency, follows its prompt's length less `cached_tokens`."""
    for ask in (lambda text, **options: server.chat(user(text), **options), server.complete):
        ask(prefix + "738291", max_tokens=1)
        for suffix in ("", "#"):
            for known in ("", "7382"):
                guesses = [prefix + known + digit + suffix for digit in "0123456789"]
                assert len({cached_tokens(ask(guess, max_tokens=1)) for guess in guesses}) == 1


def test_a_conversation_reuses_its_history_to_the_end_of_the_last_completion(server):
    messages = user("Tell me a story.")
    fixed_output = {"structured_outputs": {"choice": ["the end"]}}
    for _ in range(12):
        response = server.chat(messages, extra_body=fixed_output, temperature=0)
        messages += [{"role": "assistant", "content": response.choices[0].message.content}]
        messages += user("Go on.")
        assert cached_tokens(server.chat(messages, max_tokens=1)) > response.usage.prompt_tokens - 8
    ids = [1, *range(100, 110)]
    server.complete(ids, logit_bias={str(EOS): 100})
    assert cached_tokens(server.complete([*ids, EOS, 7], max_tokens=1)) == len(ids)


def test_each_key_and_each_salt_has_its_own_cache(server):
    def num_cached(key, **fields):
        headers = {"Authorization": f"Bearer {key}"}
        return cached_tokens(
            server.complete([5] * 200, max_tokens=1, extra_body=fields, extra_headers=headers)
        )

    tenants = [(key, salt) for key in KEYS for salt in (None, "a", "b")]
    assert [num_cached(key, cache_salt=salt) for key, salt in tenants] == [0] * 6
    assert [num_cached(key, cache_salt=salt) for key, salt in tenants] == [192] * 6
    assert num_cached(KEYS[0], cache_prompt=False) == 0


def test_the_metrics_do_not_show_routing_by_default(server):
    server.complete()
    assert "moekit_steps_total" in (metrics := server.http.get("/metrics").text)
    assert "expert" not in metrics


@pytest.mark.parametrize("variable", ["", " "])
def test_an_empty_key_is_refused(variable, monkeypatch):
    monkeypatch.setenv("MOEKIT_API_KEY", variable)
    assert "An API key is empty" in refuse("serve", "--port", 0)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_an_address_that_others_can_reach_needs_a_key(address):
    (key,) = AccessPolicy.from_options(address, [], False, []).api_keys
    (other,) = AccessPolicy.from_options(address, [], False, []).api_keys
    assert key != other
    assert len(key) > 30
    assert AccessPolicy.from_options(address, ["mine"], False, []).api_keys == ["mine"]
    assert AccessPolicy.from_options(address, [], True, []).api_keys == []
    assert AccessPolicy.from_options("127.0.0.1", [], False, []).api_keys == []
    for keys, no_api_key in ((["mine", ""], False), (["mine"], True)):
        with pytest.raises(MoekitError):
            AccessPolicy.from_options(address, keys, no_api_key, [])


@pytest.mark.parametrize(("num_choices", "has_several_keys"), [(16, False), (1, True)])
def test_neither_bulk_requests_nor_one_key_can_fill_the_queue(num_choices, has_several_keys):
    admission = AdmissionController(64, has_several_keys)
    reservations = []
    for _ in range(48 // num_choices):
        reservations.append(admission.reserve_queue(num_choices, 0))
        reservations[-1].__enter__()
    with pytest.raises(ApiError, match="no room"), admission.reserve_queue(num_choices, 0):
        pass
    with admission.reserve_queue(8, int(has_several_keys)):
        pass
