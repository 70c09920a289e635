import copy
import functools
import itertools
import json
import math
import re
import shlex

import cloudpickle
import numpy as np
import pytest
import speaking
import torch
from scipy.io import wavfile
from speaking import RATE, clip, transcribe

import feint
from feint.attacks import BIM, PGD, CarliniWagnerAudio
from feint.attacks.speech.goals import Say, collapse
from feint.core import hardware
from feint.core.errors import InputError
from feint.core.model import Cost
from feint.core.sound import word_errors, words
from feint.core.words import edit_distance
from feint.evaluation.request import Request
from feint.evaluation.tasks.speech import ears
from feint.evaluation.tasks.speech.search import reach
from feint.io.speech.clips import open_clips
from feint.io.speech.recogniser import load_recogniser
from feint.io.speech.wav import as_waveform, read_wav
from feint.report import render
from feint.twin.residual import damped_steps
from feint.twin.sequences import sequence_steps
from feint.twin.tape import Recording
from feint.twin.tuned import Tuned

LOUD, BRIEF = feint.Loudness(-15), CarliniWagnerAudio(steps=8)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("recogniser")


@pytest.fixture(scope="module")
def pair(home):
    return speaking.recogniser(home)


@pytest.fixture
def clips(tmp_path):
    folder = tmp_path / "clips"
    folder.mkdir()
    wavfile.write(folder / "<b>a.wav", RATE, clip(0))
    wavfile.write(folder / "b.WAV", RATE, clip(1, 2001))
    (folder / "t.tsv").write_text(
        "file\ttranscript\tattack_target\n<b>a.wav\t<script>\tGo on!\nb.WAV\t=SUM(A1)\thello\n"
    )
    return folder


def whole(x):
    return (x * 32768).numpy().astype(np.int16)


def test_saved_files_say_the_target_within_the_budget(pair, home, clips, tmp_path):
    out = tmp_path / "run"
    result = feint.evaluate(f"hf:{home}", clips, LOUD, out=out)
    for source, saved, target in [("<b>a.wav", "<b>a.wav", "GO ON"), ("b.WAV", "b.wav", "HELLO")]:
        (_, x), (rate, example) = wavfile.read(clips / source), wavfile.read(out / "adversarial" / saved)
        assert (rate, example.dtype, transcribe(pair, example)) == (RATE, np.int16, target)
        assert 20 * math.log10(np.abs(example.astype(int) - x).max() / np.abs(x).max()) <= -15
    assert result.measures["Targets reached"][:2] == (0, [1]) and result.robust_accuracy == 0
    assert -15.1 < result.measures["Median distortion"].attacked[0] <= -15
    page = (out / "report.html").read_text()
    assert page.count("data:audio/wav;base64,") == 6 and "<script>" not in page and "<b>a" not in page
    assert "media-src data:" in page  # or the browser refuses to play them
    assert ",=SUM" not in result.to_csv() + (out / "adversarial" / "transcripts.csv").read_text()
    assert feint.check(out).passed
    again = feint.evaluate(f"hf:{home}", clips, LOUD, out=out)
    assert again.threats == [LOUD] and again.seconds == result.seconds
    assert json.loads(json.dumps(again.to_dict(), allow_nan=False))["kind"] == "speech"
    assert shlex.split(result.command)[4:6] == ["--threat", "loudness:-15"]
    assert feint.evaluate(pair, out / "adversarial", feint.Linf(0)).rows.record[1]["clean"]["text"] == "HELLO"
    with pytest.raises(InputError):
        feint.evaluate(f"hf:{home}", clips, LOUD, target="other", out=out)


def test_the_error_rate_is_that_of_the_returned_examples(pair):
    data = [clip(2, 4000), clip(3, 3000)]
    truths = [transcribe(pair, x) for x in data]
    result = feint.evaluate(pair, (data, truths), [feint.Loudness(-70), feint.Loudness(-30)], effort="quick")
    errors = sum(word_errors(t, transcribe(pair, whole(x))) for t, x in zip(truths, result.adversarial, strict=True))
    clean, attacked = result.measures["Word error rate"][:2]
    assert clean == 0 <= attacked[0] < attacked[1] == errors / sum(len(words(t)) for t in truths) >= 1
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0) and "<audio" in render(result)


@pytest.mark.parametrize("target", ["go", None])
def test_with_no_budget_it_finds_a_quiet_change(pair, target):
    x = clip(4, 800)
    result = feint.attack(pair, x, feint.Loudness(), CarliniWagnerAudio(steps=40), target=target)
    example = whole(result.adversarial[0])
    share = np.abs(example.astype(int) - x).max() / np.abs(x).max()
    assert result.rows.distance[0] == pytest.approx(share) and share < (0.1 if target else 0.005)
    assert transcribe(pair, example) == "GO" if target else transcribe(pair, example) != transcribe(pair, x)
    assert result.measures["Median distortion"].attacked == [pytest.approx(20 * math.log10(share))]
    assert "<audio" in render(result)


@pytest.mark.parametrize("attack", [BRIEF, PGD(steps=4)])
def test_a_clip_gets_the_same_answer_whatever_is_beside_it(pair, attack):
    one, two = (
        feint.attack(pair, [clip(0), clip(1, n)][:k], feint.Linf(0.001), attack) for n, k in [(1, 1), (5000, 2)]
    )
    assert one.adversarial[0].equal(two.adversarial[0]) and one.rows.record[0] == two.rows.record[0]
    assert np.abs(whole(one.adversarial[0]).astype(int) - clip(0)).max() == 32 and one.status[0] == "broken"


def test_the_model_is_left_as_it_was_and_its_passes_are_counted(pair):
    net, calls = copy.deepcopy(pair[0]).train(), []
    net.register_forward_pre_hook(lambda _, args, kw: calls.append((*args, *kw.values())[0].shape[1]), with_kwargs=True)
    state = torch.get_rng_state()
    with torch.inference_mode():
        result = feint.attack((net, pair[1]), clip(0, 8400), feint.Linf(1e-4), BRIEF, target="hello")
    assert net.training and all(p.grad is None and p.requires_grad for p in net.parameters())
    assert torch.get_rng_state().equal(state)
    assert (result.cost.forward, result.cost.backward) == (calls.count(8400), 8)
    assert result.status[0] == "unbroken" and result.measures["Targets reached"].attacked == [0]


@pytest.mark.parametrize("fault", ["clean", "attacked", "gradient"])
def test_a_failing_model_is_never_robust(pair, fault):
    net = copy.deepcopy(pair[0])

    def spoil(_, inputs, scores):
        if fault == "gradient":
            return scores + (scores * 0).sqrt()
        return scores * math.nan if fault == "clean" or scores.requires_grad else scores

    net.lm_head.register_forward_hook(spoil)
    result = feint.attack((net, pair[1]), (clip(0), transcribe(pair, clip(0))), LOUD, BRIEF)
    assert result.status[0] == "error" and result.robust_accuracy == 0
    assert result.measures["Word error rate"].attacked == [1] and "error" in render(result)


def test_a_model_that_hides_its_gradient_is_refused(pair):
    net = copy.deepcopy(pair[0])
    net.wav2vec2.register_forward_pre_hook(lambda _, args: ((args[0] * 64).round() / 64, *args[1:]))
    with pytest.raises(InputError, match="gradient is zero"):
        feint.attack((net, pair[1]), clip(0), LOUD, BRIEF)


def test_large_logits_hide_nothing(pair):
    net = copy.deepcopy(pair[0])
    net.lm_head.register_forward_hook(lambda _, inputs, scores: scores * 1e5)
    assert feint.attack((net, pair[1]), clip(0), feint.Loudness(-40), BRIEF).status[0] == "broken"


def test_evaluate_is_as_strong_as_each_attack(pair, monkeypatch):
    # With its own attack at a standstill, it has only the others to go by.
    monkeypatch.setattr(CarliniWagnerAudio, "search", lambda self, run: BIM(1, 1e-9, "margin").search(run))
    job = pair, clip(2, 4000), feint.Loudness(-50)
    results = feint.evaluate(*job), feint.attack(*job, PGD()), feint.attack(*job, BIM())
    whole, *singles = (result.measures["Word error rate"].attacked[0] for result in results)
    assert whole >= max(singles) > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("target", ["go", None])
def test_on_cuda(pair, monkeypatch, target):
    monkeypatch.setattr(ears, "_SMALL_WEIGHTS", 0)
    here, there = (feint.evaluate(pair, clip(0), LOUD, target=target, device=name) for name in ("cpu", "cuda"))
    assert there.settings.device == "cuda:0" and pair[0].device.type == "cpu"
    assert here.status[0] == there.status[0] == "broken" and here.robust_accuracy == there.robust_accuracy == 0
    heard = transcribe(pair, whole(there.adversarial[0]))
    assert heard == "GO" if target else heard != transcribe(pair, clip(0))


def test_a_twin_in_low_precision_gives_real_successes(pair, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(ears, "_SMALL_WEIGHTS", 0)
    task = Request(pair, clip(0), *[None] * 6, 0, None).task([LOUD], None, "standard", "go")
    x = task.read(np.arange(1))[0]
    with task.borrowed(0):
        scores = task.ears.oracle(task._goal(0, x), len(x), Cost(), True).scores(x[None])
    assert 1e-3 < (scores - task.ears.recogniser.scores(x).flatten()).abs().max() < 1
    assert cloudpickle.loads(cloudpickle.dumps(task)).ears.recogniser.scores(x).equal(task.ears.recogniser.scores(x))
    result = feint.evaluate(pair, clip(0), LOUD, target="go")
    assert transcribe(pair, whole(result.adversarial[0])) == "GO"


@pytest.mark.parametrize(
    "settings", [{}, {"feat_extract_norm": "layer", "conv_bias": True, "do_stable_layer_norm": True}]
)
def test_the_twin_agrees_at_another_length(tmp_path, settings):
    forward = load_recogniser(speaking.recogniser(tmp_path, **settings), None).forward
    x = torch.from_numpy(clip(0, 1777) / 32768).float()[None].requires_grad_()
    recording = Recording(forward, x[:, :500].detach())
    steps, damped = sequence_steps(recording, torch.float32), damped_steps(recording, 0.5)
    twins = forward, *(Tuned(forward, recording, torch.float32, one) for one in (steps, steps | damped))
    scores = [twin(x) for twin in twins]
    own, exact, smooth = (torch.autograd.grad(one.square().mean(), x)[0] for one in scores)
    assert len(steps) >= 5 and len(damped) == 3 and all(one.allclose(scores[0], atol=1e-3) for one in scores)
    assert (exact - own).norm() < 1e-4 * own.norm() < (smooth - own).norm() < own.norm()


def test_the_loss_sums_over_every_path_that_reads_as_the_target(pair):
    recogniser = load_recogniser(pair, None)
    scores = torch.randn(4, len(speaking.TOKENS), generator=torch.Generator().manual_seed(0))
    chances, (g, o) = scores.softmax(1), recogniser.encode("GO")
    paths = [p for p in itertools.product([0, 4, g, o], repeat=4) if collapse(p, 0) in ([g, o], [g, o, 4])]
    total = sum(chances[range(4), path].prod() for path in paths)
    goal = Say(torch.zeros(1), True, recogniser=recogniser, phrase="GO")
    assert float(goal.gain(scores.view(1, -1))) == pytest.approx(math.log(total) - 1, abs=1e-4)


def test_edits_against_their_definition():
    @functools.cache
    def slow(a, b):
        if not a or not b:
            return len(a + b)
        return min(slow(a[1:], b) + 1, slow(a, b[1:]) + 1, slow(a[1:], b[1:]) + (a[0] != b[0]))

    random = np.random.default_rng(0)
    for _ in range(200):
        a, b = ("".join(random.choice(list("abc"), random.integers(8))) for _ in range(2))
        assert edit_distance(a, b) == edit_distance(list(a), list(b)) == slow(a, b)
    assert word_errors("'Well-known', she said: don\N{RIGHT SINGLE QUOTATION MARK}t.", "WELL KNOWN SHE SAID DON'T") == 0


def test_the_bound_is_the_widest_that_the_budget_allows():
    random = np.random.default_rng(0)
    for top, db in [(1000, -20), *zip(random.integers(1, 32768, 200), random.uniform(-80, -1, 200), strict=True)]:
        threat = feint.Loudness(db)
        steps = reach(threat, torch.tensor([-top / 32768]))
        assert steps / top <= threat.eps < (steps + 1) / top


def test_loudness_is_spelled_in_decibels():
    threats = feint.Loudness.parse("-40dB, -25.5")
    assert [str(threat) for threat in threats] == ["Loudness -40 dB", "Loudness -25.5 dB"]
    assert threats[0].eps == 0.01 and feint.Loudness.spell(threats) == "-40,-25.5"
    for db in (25, 0, math.nan, "-25"):
        with pytest.raises(InputError, match="such as -25"):
            feint.Loudness(db)


@pytest.mark.parametrize(
    ("rate", "store"),
    [
        (RATE, lambda x: (x * 128 + 128).round().astype(np.uint8)),
        (RATE, lambda x: (x * 2**31).astype(np.int32)),
        (8_000, lambda x: x.astype(np.float32)),
        (44_100, lambda x: (np.stack([1.5 * x, 0.5 * x], 1) * 32768).astype(np.int16)),
    ],
)
def test_any_wav_becomes_the_same_waveform(tmp_path, rate, store):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)

    wavfile.write(tmp_path / "a.wav", rate, store(tone(rate)))
    x = as_waveform(*read_wav(tmp_path / "a.wav"), RATE, "a")
    assert np.abs(x.numpy() - tone(RATE))[50:-50].max() < 0.005 and x.equal((x * 32768).round() / 32768)


def test_waveforms_from_python():
    x = clip(0)
    stereo = torch.from_numpy(np.stack([x, x]) / 32768).float()
    for data in (
        x,
        [x],
        x[None],
        (stereo, RATE),
        [(RATE, x)],
        [{"array": x / 32768, "sampling_rate": RATE}],
        ([x], ["a"]),
    ):
        found = open_clips(data, None, None)
        assert len(found.sources) == 1 and (whole(as_waveform(*found.samples(0, RATE), RATE, "")) == x).all()


@pytest.mark.parametrize(
    "table",
    [
        "\ufeffMy clips\r\n\r\nText;File Name;\r\none, two;b.WAV;\r\n;;\r\n",
        'b.WAV,"one, two"\n',
        'id,path,sentence\n7,.\\b.WAV,"one, two"\n',
    ],
)
def test_tables_as_people_save_them(clips, table):
    (clips / "t.tsv").write_text(table, encoding="utf-8")
    found = open_clips(clips, None, None)
    assert (found.names, found.transcripts, found.targets) == (["b.WAV"], ["one, two"], None)
    assert "leaves out 1 WAV file" in found.notes[0]


def test_a_target_may_be_a_phrase_a_column_a_list_or_none(pair, clips):
    def targets(target, **options):
        return feint.evaluate(pair, clips, feint.Linf(0), target=target, **options).settings.target

    assert targets(None) == targets("attack_target") == ["GO ON", "HELLO"] and targets("") is None
    assert targets("don\N{RIGHT SINGLE QUOTATION MARK}t  re-heat.") == ["DON'T RE HEAT"] * 2
    assert {targets(["a", "i"], limit=1, seed=seed)[0] for seed in range(6)} == {"A", "I"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "dial 911"}, "cannot write '9'"),
        ({"target": "?"}, "has no words"),
        ({"target": "ll" * 6}, "needs 23 of the model's frames, and clip-0 has 19"),
        ({"target": 3}, "A target is a phrase"),
        ({"threat": feint.L2(1)}, "within Loudness or a plain Linf"),
        ({"threat": feint.Linf(64)}, "allows any change"),
        ({"threat": feint.Linf(1e-6)}, "allows no change"),
        ({"attack": feint.attacks.CarliniWagner()}, "Attacks that fit: CarliniWagnerAudio"),
        ({"attack": PGD(loss="dlr")}, "takes no loss"),
        ({"mean": 0.5}, "Leave out mean"),
        ({"text": "words"}, "no table"),
        ({"data": np.zeros(1600)}, "silent"),
        ({"data": clip(0, 20)}, "too short"),
        ({"data": np.zeros(61 * RATE)}, "lasts 61 s"),
        ({"data": clip(0).astype(float)}, "not numbers from -1 to 1"),
        ({"data": np.full(1600, np.nan)}, "not numbers from -1 to 1"),
        ({"data": ([clip(0)], ["a", "b"])}, "2 transcripts for 1 clip"),
        ({"model": torch.nn.Linear(1600, 2)}, "needs a CTC model"),
    ],
)
def test_refusals(pair, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        feint.attack(**{"model": pair, "data": clip(0), "threat": LOUD, "attack": BRIEF} | change)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("t.tsv", b"file,text\nb.WAV,a\nc.wav,b\n", "Line 3 .* 'c.wav'"),
        ("t.tsv", b"file,text\nb.WAV,a, b\n", "Line 2 .* does not fit"),
        ("t.tsv", b"file,text,target\nb.WAV,a,\n", "nothing under target"),
        ("t.tsv", b"file,spoken\nb.WAV,a\n", "no column for the transcripts"),
        ("u.csv", b"file,text\nb.WAV,a\n", "several tables"),
        ("b.WAV", b"ID3", "Cannot read .*b.WAV"),
        ("b.WAV", None, "Cannot read .*b.WAV"),
    ],
)
def test_bad_files_are_named(pair, clips, file, content, message):
    (clips / file).write_bytes(content or (clips / file).read_bytes()[:-1000])
    with pytest.raises(InputError, match=message):
        feint.evaluate(pair, clips, LOUD)
