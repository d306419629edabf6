"""Bans and the keys of generation_config.json, against the tokens that transformers gives."""

import json
import random
import shutil

import openai
import pytest
import serving
from conftest import FIXTURES, TINY

import jaxllm
from jaxllm import cli
from jaxllm.sampling.bans import parse_bans
from jaxllm.serve.bodies import CompletionBody
from jaxllm.serve.errors import ApiError

EXPECTED = json.loads((FIXTURES / "generation.json").read_text())
BANS, CONFIGS = EXPECTED["bans"], EXPECTED["generation_configs"]
GREEDY_BANS = [case for case in BANS if "num_beams" not in case["settings"]]


def settings_of(case):
    return case["settings"] | {"logit_bias": dict(case["logit_bias"])}


def tokens(model, prompts, **settings):
    return [result.tokens for result in jaxllm.generate(model, prompts, **settings)]


def folder_with(tmp_path, **generation_config):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder


@pytest.mark.parametrize("case", BANS)
def test_bans_give_transformers_tokens(tiny, case):
    assert tokens(tiny, case["prompts"], **settings_of(case)) == case["sequences"]


@pytest.mark.parametrize("case", GREEDY_BANS)
def test_bans_hold_with_drafts(tiny, case):
    assert tokens(tiny, case["prompts"], **settings_of(case), draft="ngram") == case["sequences"]


def test_bans_stay_with_their_own_request(tiny):
    case = GREEDY_BANS[3]
    plain = jaxllm.generate(tiny, case["prompts"][0], max_new_tokens=24).tokens
    neighbour = jaxllm.stream(tiny, case["prompts"][0], max_new_tokens=24)
    next(neighbour)
    assert tokens(tiny, case["prompts"], **settings_of(case)) == case["sequences"]
    assert list(neighbour)[-1].generation.tokens == plain != case["sequences"][0]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_no_ngram_can_repeat(tiny, size):
    rng = random.Random(size)
    _, bans = parse_bans({"no_repeat_ngram_size": size}, tiny.config, [])
    for length in range(1, 60):
        so_far = rng.choices(range(3), k=length)
        seen = {tuple(so_far[start : start + size]) for start in range(length)}
        repeats = [token for token in range(3) if length >= size and tuple([*so_far, token][-size:]) in seen]
        assert bans.banned(so_far, 1) == repeats


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"suppress_tokens": [301]}, "an id in suppress_tokens is 301"),
        ({"begin_suppress_tokens": 5}, "begin_suppress_tokens must be a list"),
        ({"bad_words_ids": [5]}, "each word of bad_words_ids must be a list"),
        ({"bad_words_ids": [[]]}, "empty word"),
        ({"bad_words_ids": [[5, -1]]}, "an id in bad_words_ids is -1"),
        ({"bad_words_ids": [[5, 6]] * 2**18}, "more than 262,144"),
        ({"no_repeat_ngram_size": 257}, "no_repeat_ngram_size is 257"),
        ({"suppress_tokens": range(301)}, "every token is banned"),
        ({"begin_suppress_tokens": range(100), "suppress_tokens": range(100, 296)}, "every token is banned"),
    ],
)
def test_bad_bans_are_named(tiny, settings, cause):
    with pytest.raises(ValueError, match=cause):
        jaxllm.generate(tiny, [1, 5], **settings)


def test_bans_in_the_command_and_its_batch_rows(tmp_path, capsys):
    case, *others = GREEDY_BANS[:4]
    rows = [{"prompt": case["prompts"][0]}]
    rows += [{"prompt": other["prompts"][0], "suppress_tokens": []} | other["settings"] for other in others]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row | {"id": i}) + "\n" for i, row in enumerate(rows)))
    flags = ["--suppress-tokens", json.dumps(case["settings"]["suppress_tokens"]), "--max-new-tokens", "24"]
    flags += ["--model", str(TINY), "--max-batch", "4", "--input", str(tmp_path / "rows.jsonl")]
    assert cli.run(["generate", *flags]) == 0
    results = sorted(map(json.loads, capsys.readouterr().out.splitlines()), key=lambda result: result["id"])
    assert [result["tokens"] for result in results] == [one["sequences"][0] for one in (case, *others)]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serving.server(tmp_path_factory.mktemp("server") / "log", max_batch=1) as (_, url):
        yield openai.OpenAI(base_url=url, api_key="unused", max_retries=0)


@pytest.mark.parametrize("case", GREEDY_BANS[:4])
def test_bans_in_the_server(tiny, client, case):
    bans = {name: value for name, value in case["settings"].items() if name != "max_new_tokens"}
    body = {"prompt": case["prompts"], "max_tokens": 24} | bans
    choices = client.post("/completions", body=body, cast_to=object)["choices"]
    expected = jaxllm.generate(tiny, case["prompts"], **case["settings"])
    assert [result.tokens for result in expected] == case["sequences"]
    assert [choice["text"] for choice in choices] == [result.text for result in expected]


def test_the_server_refuses_too_many_constant_bans_and_a_checkpoints_beams(tiny):
    with pytest.raises(ApiError, match="at most 512"):
        CompletionBody(prompt="a", suppress_tokens=[5] * 512, bad_words_ids=[[6]]).requests(tiny)
    beams = jaxllm.load(TINY, max_batch=4, generation_config={"num_beams": 2})
    with pytest.raises(ApiError, match="the checkpoint sets num_beams"):
        CompletionBody(prompt="a").requests(beams)


@pytest.mark.parametrize("case", CONFIGS)
def test_a_generation_config_gives_transformers_tokens(case, tmp_path):
    model = jaxllm.load(folder_with(tmp_path, **case["file"]), max_batch=4)
    assert tokens(model, case["prompts"]) == case["sequences"]


@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_every_key_survives_saving(format, tmp_path):
    file = {key: value for case in CONFIGS for key, value in case["file"].items()} | {"typical_p": 0.5}
    model = jaxllm.load(folder_with(tmp_path, **file), backend="xla")
    jaxllm.save(model, tmp_path / "saved", format)
    expected = {"stop" if key == "stop_strings" else key: file[key] for key in file.keys() - {"eos_token_id"}}
    assert jaxllm.load(tmp_path / "saved", backend="xla").defaults == expected
    if format == "hf":
        assert json.loads((tmp_path / "saved" / "generation_config.json").read_text()).keys() == file.keys()


@pytest.mark.parametrize(
    ("key", "value", "refused", "allowed"),
    [
        ("typical_p", 0.5, {"temperature": 1.0}, {}),
        ("penalty_alpha", 0.6, {}, {"temperature": 1.0}),
        ("early_stopping", True, {"num_beams": 2}, {}),
        ("stop_strings", ["a"], {"num_beams": 2}, {"num_beams": 2, "stop": []}),
        ("num_beams", 2, {"temperature": 1.0}, {"temperature": 1.0, "num_beams": 1}),
        ("num_return_sequences", 2, {}, {"num_return_sequences": 1}),
        ("max_length", 2, {"max_new_tokens": None}, {}),
        ("forced_eos_token_id", 0, {}, None),
        ("sequence_bias", [[[5, 6], 1.0]], {}, None),
        ("cache_implementation", "quantized", {}, None),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_and_can_be_dropped(tiny, tmp_path, key, value, refused, allowed):
    def run(model, settings):
        return tokens(model, [[1, 40]], **{"max_new_tokens": 4, "seed": 0} | settings)

    folder = folder_with(tmp_path, **{key: value})
    model = jaxllm.load(folder, max_batch=4, max_context=64)
    with pytest.raises(ValueError, match=f'generation_config={{"{key}": None}}'):
        run(model, refused)
    if allowed is not None:
        assert run(model, allowed) == run(tiny, allowed)
    assert jaxllm.load(folder, generation_config={key: None}).defaults == {}


def test_values_that_ask_for_nothing_are_no_defaults(tmp_path):
    neutral = {"typical_p": 1.0, "num_beams": 1, "early_stopping": False, "min_length": 0, "bad_words_ids": None}
    assert jaxllm.load(folder_with(tmp_path, **neutral, cache_implementation="hybrid")).defaults == {}


def test_overriding_the_generation_config(tmp_path, capsys):
    folder = folder_with(tmp_path, guidance_scale=2.0)
    sampling = jaxllm.load(folder, generation_config={"guidance_scale": 1, "temperature": 0.5}).defaults
    assert sampling == {"temperature": 0.5, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
    with pytest.raises(ValueError, match="cannot set 'temprature'"):
        jaxllm.load(folder, generation_config={"temprature": 0.5})
    command = ["generate", "a", "--model", str(folder), "--max-batch", "4", "--json"]
    assert cli.run(command) == 2
    assert "guidance_scale" in capsys.readouterr().err
    override = '{"guidance_scale": null, "num_beams": 2, "max_new_tokens": 3}'
    assert cli.run([*command, "--generation-config", override]) == 0
    assert len(json.loads(capsys.readouterr().out)["tokens"]) == 3
