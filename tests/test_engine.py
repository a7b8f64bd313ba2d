"""The engine's loop, over a runner that samples as a GPU does and whose cache holds tokens."""

import threading
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from moekit.completion import Generation
from moekit.engine.engine import Engine
from moekit.engine.runner import Launch, Prediction
from moekit.engine.sampling import Sampler, Sampling, choose
from moekit.ops import PAGE

VOCABULARY, EOS = 12, 11


def logits_after(tokens):
    logits = np.random.default_rng([len(tokens), sum(tokens)]).normal(0, 2, VOCABULARY)
    logits[EOS] -= 3
    return logits.astype(np.float32)


class TokenRunner:
    samples = True

    def __init__(self, pages, step_tokens):
        self.placement = SimpleNamespace(pages=pages, step_tokens=step_tokens)
        self.cache, self.launches, self.ahead = np.full((pages, PAGE), -1), 0, 0

    def launch(self, jobs, copies=(), after=None):
        self.launches, self.ahead = self.launches + 1, self.ahead + bool(after)
        for source, target in copies:
            self.cache[target] = self.cache[source]
        predictions, drawn = [], []
        for index, ((ids, start, pages, wanted), draws, _) in enumerate(jobs):
            ids = [after[0].tokens[after[1][index]]] if after else ids
            for position, token in enumerate(ids, start):
                self.cache[pages[position // PAGE], position % PAGE] = token
            seen = self.cache[list(pages)].reshape(-1)[: start + len(ids)].tolist()
            rows = [logits_after(seen[: len(seen) - back]) for back in reversed(range(wanted))]
            tokens = [choose(row, draw) for row, draw in zip(rows, draws, strict=False)]
            predictions.append(Prediction(np.array(rows), tokens) if wanted else None)
            drawn += tokens
        return Launch(lambda: predictions, drawn)


def alone(prompt, options):
    sampler, answer = Sampler(options, prompt), []
    while len(answer) < options.max_tokens and EOS not in answer:
        answer.append(choose(logits_after(prompt + answer), sampler.draw()))
        sampler.accept(answer[-1])
    return answer


def finish(runner, plan):
    engine = Engine(runner)
    generations = [Generation(p, options, 256, {EOS}, None, False) for p, options in plan]
    engine.submit(generations)
    answers = [generation.result().token_ids for generation in generations]
    for thread in threading.enumerate():
        if thread.name == "moekit-engine":
            thread.join()
    assert engine.scheduler.pool.available == runner.placement.pages
    return answers


requests = st.tuples(
    st.integers(1, 130).map(lambda length: [1, 2] * (length // 2) + [length % 5]),
    st.builds(
        Sampling,
        max_tokens=st.integers(1, 90),
        seed=st.integers(0, 2),
        presence_penalty=st.sampled_from([0, 0, 0, 0, 1]),
    ),
)


@settings(max_examples=60)
@given(st.lists(requests, min_size=1, max_size=6), st.integers(4, 12), st.integers(8, 200))
def test_running_ahead_changes_no_answer_and_leaks_no_page(plan, pages, step_tokens):
    assert finish(TokenRunner(pages, step_tokens), plan) == [alone(*request) for request in plan]


def test_every_step_but_the_first_is_launched_before_its_tokens_are_read():
    runner, options = TokenRunner(4, 64), Sampling(max_tokens=80, ignore_eos=True)
    finish(runner, [([1], options), ([2, 3], options)])
    assert (runner.launches, runner.ahead) == (80, 79)
