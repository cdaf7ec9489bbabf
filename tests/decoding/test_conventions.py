"""What transformers' users pass to `generate`."""

import threading

import pytest
import torch
import transformers
from transformers import GenerationConfig

import d2f_ext
from tests.support import golden
from tests.support.golden import DATA, EOS

PROMPT = "$CDE"


@pytest.fixture(scope="module")
def loaded():
    folder = DATA / "dream-tiny"
    return d2f_ext.load(folder, f"{folder}-d2f-lora", device="cpu", decoder=d2f_ext.D2F(8))


@pytest.fixture
def answer(loaded):
    model, tokenizer = loaded

    def answer(*prompts, **settings):
        inputs = tokenizer(list(prompts or [PROMPT]), return_tensors="pt", padding=True)
        ids = model.generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        return texts if len(texts) > 1 else texts[0]

    return answer


class Collector:
    def __init__(self):
        self.columns, self.ended = [], False

    def put(self, tokens):
        self.columns.append(tokens.view(len(tokens), -1))

    def end(self):
        self.ended = True


def test_a_text_streamer_gets_the_final_text_in_order(loaded, answer):
    streamer = transformers.TextIteratorStreamer(loaded[1], True, 30, skip_special_tokens=True)
    threading.Thread(target=answer, kwargs={"streamer": streamer}).start()
    assert "".join(streamer) == answer()


def test_a_streamer_gets_a_batch_column_by_column_while_decoding_goes_on(loaded):
    streamer, progress = Collector(), []
    batch = golden.padded([[3, 55], [14, 3, 33], [3, 50]])
    sequences = loaded[0].generate(
        **batch,
        streamer=streamer,
        max_batch_size=2,
        on_commit=lambda *_: progress.append(len(streamer.columns)),
    )
    assert torch.equal(torch.cat(streamer.columns, dim=1), sequences)
    assert streamer.ended
    assert len(set(progress)) > 2


def test_a_streamer_is_ended_after_an_error(answer):
    streamer = Collector()
    with pytest.raises(ZeroDivisionError):
        answer(streamer=streamer, on_commit=lambda *_: 1 / 0)
    assert streamer.ended


def test_callbacks_report_each_commit_and_each_answer(loaded):
    commits, answers = [[], []], {}
    output = loaded[0].generate(
        **golden.padded([[14, 3, 33], [3, 55]]),
        on_commit=lambda row, made: commits[row].append(made),
        on_finish=answers.__setitem__,
        return_dict_in_generate=True,
    )
    assert commits == output.commits
    assert list(answers) == [1, 0]
    assert [answers[0], answers[1]] == [
        golden.up_to_eos(x) for x in output.sequences[:, 3:].tolist()
    ]


def test_a_callback_that_generates_gets_an_error_and_not_a_deadlock(answer):
    with pytest.raises(RuntimeError, match="callbacks"):
        answer(on_commit=lambda *_: answer())
    assert answer()


def test_stop_strings(loaded, answer):
    whole = answer(PROMPT, "$RS")
    stops = [whole[0][5:8], whole[1][10:12]]
    assert answer(PROMPT, "$RS", stop_strings=stops, tokenizer=loaded[1]) == [
        whole[0][:8],
        whole[1][:12],
    ]
    with pytest.raises(ValueError, match="tokenizer"):
        answer(stop_strings="x")


def test_criteria_that_keep_state_by_row(loaded, answer):
    done, wanted = torch.zeros(2, dtype=torch.bool), loaded[1].convert_tokens_to_ids("W")

    def after_w(input_ids, scores):
        return done.bitwise_or_(input_ids[:, -1] == wanted)

    expected = [text[: text.index("W") + 1] for text in answer(PROMPT, "$RS")]
    assert answer(PROMPT, "$RS", stopping_criteria=[after_w]) == expected


def test_transformers_own_criteria_and_processors(loaded, answer):
    criteria = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(9)])
    assert answer(stopping_criteria=criteria) == answer()[:5]
    suppress = transformers.SuppressTokensLogitsProcessor(loaded[1].encode("GH"))
    assert not set("GH") & set(
        answer(logits_processor=transformers.LogitsProcessorList([suppress]))
    )
    force_eos = transformers.ForcedEOSTokenLogitsProcessor(8, EOS)
    assert [len(x) for x in answer(PROMPT, "$R", logits_processor=[force_eos])] == [3, 3]


def test_num_return_sequences(answer):
    texts = answer(PROMPT, "$ab", num_return_sequences=3, temperature=1.5, max_new_tokens=24)
    assert len(set(texts)) == 6
    assert ["FG" in x or "HI" in x or "JK" in x for x in texts] == [True] * 3 + [False] * 3
    with pytest.raises(ValueError, match="sampling"):
        answer(num_return_sequences=2)


def test_a_generation_config_is_the_same_as_its_arguments(loaded, answer):
    settings = {"max_new_tokens": 20, "do_sample": True, "temperature": 2.0, "top_k": 9}
    expected = answer(**settings, generator=torch.Generator().manual_seed(1))
    config = GenerationConfig(**settings | {"max_new_tokens": 3})
    seeded = torch.Generator().manual_seed(1)
    assert answer(generation_config=config, max_new_tokens=20, generator=seeded) == expected
    assert answer(generation_config=loaded[0].generation_config) == answer()
    with pytest.raises(ValueError, match="num_beams"):
        answer(generation_config=GenerationConfig(num_beams=2))


@pytest.mark.parametrize("family", golden.FAMILIES)
def test_the_text_generation_pipeline(family):
    model, tokenizer = d2f_ext.load(DATA / f"{family}-tiny", device="cpu", decoder=d2f_ext.D2F(8))
    vars(model.generation_config).update(do_sample=True, temperature=9.0, repetition_penalty=1.1)
    pipeline = transformers.pipeline(
        "text-generation", model=model, tokenizer=tokenizer, device="cpu"
    )

    def direct(ids, **settings):
        return tokenizer.decode(
            model.generate(torch.tensor([ids]), **settings)[0], skip_special_tokens=True
        )

    expected = [direct(tokenizer.encode(prompt)) for prompt in (PROMPT, "#a")]
    assert [x[0]["generated_text"] for x in pipeline([PROMPT, "#a"], batch_size=2)] == expected
    chat = pipeline(
        [{"role": "user", "content": PROMPT}], max_new_tokens=9, decoder=d2f_ext.LLaDA()
    )
    expected = direct([97, *tokenizer.encode(PROMPT)], max_new_tokens=9, decoder=d2f_ext.LLaDA())
    assert PROMPT + chat[0]["generated_text"][-1]["content"] == expected
    sampled = pipeline(PROMPT, temperature=3.0, max_new_tokens=20, num_return_sequences=2)
    assert sampled[0] != sampled[1]
