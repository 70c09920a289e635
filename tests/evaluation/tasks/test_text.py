import copy
import csv
import itertools
import json
import math
import shlex

import cloudpickle
import numpy as np
import pytest
import reading
import torch
from reading import GROUPS, WEIGHTS, bag, classify, sentences
from torch import nn

import feint
from feint import Edits, Words
from feint.attacks import PGD, DeepWordBug, HotFlip, WordSubstitution
from feint.cli import main
from feint.core import hardware
from feint.core.errors import InputError
from feint.core.words import as_tensor, edit_distance, is_slip, split
from feint.evaluation.request import Request
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.tasks.text.desk import Estimator
from feint.io.text.corpus import open_corpus
from feint.io.text.transformer import Transformer
from feint.report import render
from feint.report.kinds.text import marked

TYPOS = Words(0.4, similarity=1)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("classifier")


@pytest.fixture(scope="module")
def pair(home):
    return reading.classifier(home)


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    return reading.write_vectors(tmp_path_factory.mktemp("vectors") / "vectors.txt")


def labelled(texts):
    return texts, bag(texts).argmax(1)


def fewest_changes(text, typos):
    """By brute force on `bag`, where a typo takes a word's weight away."""
    words = text.split()
    opposites = [{"good", "bad"}, {"fine", "bad"}, {"decent", "bad"}]
    options = [
        [new for group in GROUPS if old in group for new in group if {old, new} not in opposites] + ["x"] * typos
        for old in words
    ]
    variants = list(itertools.product(*options))
    fooled = bag(map(" ".join, variants)).argmax(1) != bag([text]).argmax()
    counts = [sum(old != new for old, new in zip(words, variant, strict=True)) for variant in variants]
    return np.where(fooled, counts, np.inf).min()


@pytest.mark.parametrize("typos", [False, True])
def test_evaluate_finds_what_brute_force_does(vectors, typos):
    texts = sentences(12)
    fewest = np.array([fewest_changes(text, typos) for text in texts])
    assert len(set(fewest)) > 2
    threats = [Words(share, typos=typos, neighbours=vectors) for share in (0.2, 0.4, None)]
    curve = feint.evaluate(bag, labelled(texts), threats[:2], effort="quick")
    assert (curve.rows.robust == (fewest[:, None] > [1, 2])).all()
    smallest = feint.evaluate(bag, labelled(texts), threats[2], effort="quick")
    assert smallest.rows.distance == pytest.approx(fewest / 5)


def test_the_greedy_attacks_are_exact_where_words_add_up(vectors):
    texts = sentences(20, seed=1)
    synonyms = feint.attack(bag, labelled(texts), Words(0.4, neighbours=vectors), WordSubstitution())
    assert (synonyms.status == "broken").tolist() == [fewest_changes(text, False) <= 2 for text in texts]
    typos = feint.attack(bag, labelled(texts), TYPOS, DeepWordBug())
    for text, status in zip(texts, typos.status, strict=True):
        words, label = text.split(), bag([text]).argmax()
        rests = [" ".join(rest) for size in (3, 4) for rest in itertools.combinations(words, size)]
        assert (status == "broken") == (bag(rests).argmax(1) != label).any()


def all_three(texts):
    return np.array([bool({"good", "fine", "tale"} & set(text.split())) for text in texts])


def logarithms(texts):
    return np.where(np.eye(2)[all_three(texts) * 1], 0, -np.inf)


@pytest.mark.parametrize(
    "model",
    [lambda texts: all_three(texts) * 1, lambda texts: np.eye(2)[all_three(texts) * 1], logarithms],
    ids=["labels", "hard probabilities", "logarithms"],
)
def test_flat_scores_hide_no_break_that_takes_several_changes(model):
    data = ["good fine film and tale"], [1]
    assert feint.evaluate(model, data, Words(0.6, similarity=1)).status[0] == "broken"
    assert feint.attack(model, data, Words(1, similarity=1), DeepWordBug()).status[0] == "broken"
    assert feint.evaluate(model, data, TYPOS, effort="quick").status[0] == "unbroken"


def test_a_long_text_takes_several_typos_in_one_query():
    def model(texts):
        whole.extend(text for text in texts if len(text) > 100)
        return bag(texts)

    whole, text = [], "good " * 60 + "dull " * 30
    result = feint.attack(model, ([text], [1]), Words(0.5, similarity=1), DeepWordBug())
    assert 31 / 90 <= result.rows.distance[0] <= 0.5 and len(whole) < 20


def test_words_of_other_classes_come_from_beyond_the_shard():
    result = feint.evaluate(
        lambda texts: [int("good" in t) for t in texts], (["dull", "good"], [0, 1]), Edits(4), shards=2
    )
    assert result.adversarial[0] == "good"


def test_labels_by_name_and_a_target():
    def topic(texts):
        return ["sport" if "goal" in text else "money" if "bank" in text else "other" for text in texts]

    data = ["goal at the bank", "a late goal", "the bank", "rain"], ["sport", "sport", "money", "other"]
    result = feint.evaluate(topic, data, Words(0.34, similarity=1), target="money", effort="quick")
    assert result.status.tolist()[:2] == ["broken", "unbroken"] and topic(result.adversarial)[0] == "money"


def test_a_scikit_learn_pipeline():
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts, labels = labelled(sentences(40))
    names = np.array(["sad", "happy"])[labels]
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, names)
    result = feint.attack(model, (texts, names), Edits(2), DeepWordBug())
    assert result.clean_accuracy == model.score(texts, names) > 0.9
    assert result.robust_accuracy == model.score(result.adversarial, names) < 0.5


@pytest.mark.parametrize(
    ("example", "distance"),
    [
        ("not a Fine film, 10 times", 1 / 6),
        ("not a Godo movie, 10 times", 2 / 6),
        ("not a Fine movie, 10 tmes", math.inf),
        ("not a Bad film, 10 times", math.inf),
        ("not a Dull film, 10 times", math.inf),
        ("not a Gxxd film, 10 times", math.inf),
        ("nt a Good film, 10 times", math.inf),
        ("not a Good film, 11 times", math.inf),
        ("not a Good film 10 times", math.inf),
        ("not a Go od film, 10 times", math.inf),
    ],
)
def test_the_final_check_enforces_the_threat(vectors, example, distance):
    def model(texts):
        return [int(text != clean) for text in texts]

    clean = "not a Good film, 10 times"
    for similarity in (0.79, 0.81):
        threat = Words(0.4, similarity=similarity, neighbours=vectors)
        task = Request(model, ([clean], [0]), *[None] * 6, 0, None).task([threat], None, "quick", None)
        ledger = TaskLedger(task, np.arange(1), np.zeros(1, np.uint64), threat)
        ledger.submit([0], [as_tensor(example)], "test")
        ledger.conclude()
        assert ledger.close().distance[0] == (distance if similarity < 0.8 else math.inf)


def test_distances_against_the_textbook():
    random = np.random.default_rng(0)
    for _ in range(300):
        a, b = ("".join(random.choice(list("ab\u00e9 "), random.integers(7))) for _ in "ab")
        row = list(range(len(b) + 1))
        for i, x in enumerate(a, 1):
            above, row = row, [i]
            for j, y in enumerate(b):
                row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + (x != y)))
        swaps = {a[:i] + a[i : i + 2][::-1] + a[i + 2 :] for i in range(len(a))} - {a}
        assert edit_distance(a, b) == row[-1] and is_slip(a, b) == (row[-1] == 1 or b in swaps)
        assert "".join(split(a)) == a
    assert split("don't, \u0939\u093f\u0902\u0926\u0940 \u597d\u770b")[1::2] == [
        "don't",
        "\u0939\u093f\u0902\u0926\u0940",
        "\u597d",
        "\u770b",
    ]
    assert [Words(share).most(count) for share, count in [(0.29, 100), (0.2, 4), (1 / 3, 3), (0.2, 9)]] == [29, 0, 1, 1]


@pytest.mark.parametrize(
    "threat", [Words(0.4, similarity=0.01, neighbours="model"), Edits(2)], ids=["words", "characters"]
)
def test_examples_fool_the_model_afresh_and_evaluate_beats_each_attack(pair, threat):
    texts = sentences(8)
    labels = classify(pair, texts)
    attacks = [DeepWordBug(), HotFlip()] + [WordSubstitution()] * isinstance(threat, Words)
    whole = feint.evaluate(pair, (texts, labels), threat, effort="quick")
    for result in [whole, *(feint.attack(pair, (texts, labels), threat, attack) for attack in attacks)]:
        fooled = np.not_equal(classify(pair, result.adversarial), labels)
        assert (fooled == (result.status == "broken")).all() and fooled.sum() >= 4
        assert (whole.status[fooled] == "broken").all()
        for text, example in zip(texts, result.adversarial, strict=True):
            if isinstance(threat, Edits):
                assert edit_distance(text, example) <= 2
            else:
                assert sum(old != new for old, new in zip(text.split(), example.split(), strict=True)) <= 2


def test_hotflip_estimates_are_exact_on_a_linear_model():
    class Linear(nn.Module):
        def __init__(self, weights):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.tensor(weights)[:, None])

        def get_input_embeddings(self):
            return self.table

        def forward(self, input_ids, **_):
            return self.table(input_ids).sum(1)

    tokens = reading.tokenizer()
    net = Linear([float(WEIGHTS.get(token, 0)) for token in tokens.convert_ids_to_tokens(range(len(tokens)))])
    (slopes,) = Transformer(net, tokens, torch.device("cpu")).slopes(["a fine film"], lambda scores, _: scores[:, 1])
    assert slopes.gains(2, 6, [" good", " dull", " xyz"]) == pytest.approx([2, -4, -1])
    result = feint.attack((net, tokens), (["plot crew good movie"], [1]), Edits(1), HotFlip(steps=1))
    assert result.status[0] == "broken" and result.rows.backward[0] == 1


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_twin_agrees_within_its_tolerance(pair, monkeypatch, bfloat16):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: bfloat16)
    model, texts = Transformer(*pair, torch.device("cpu")), [*sentences(6, 9, seed=2), *sentences(6, 3)]
    estimator = Estimator(model, sentences(12))
    with model.borrowed():
        model.bind(texts, 2, None)
        error = (estimator.scores(texts) - model.scores(texts)).diff().abs()
        assert 0 < error.mean() < estimator.tolerance < 0.5
        assert cloudpickle.loads(cloudpickle.dumps(estimator)).scores(texts).equal(estimator.scores(texts))


def test_the_model_is_left_as_it_was_and_its_passes_are_counted(pair):
    net, calls, texts = copy.deepcopy(pair[0]).train(), [], sentences(16)
    net.register_forward_hook(lambda module, inputs, output: calls.append(len(output.logits)))
    state = torch.get_rng_state()
    with torch.inference_mode():
        result = feint.attack((net, pair[1]), texts, TYPOS, HotFlip())
    assert net.training and all(p.grad is None and p.requires_grad for p in net.parameters())
    assert torch.get_rng_state().equal(state) and result.rows.label.tolist() == classify(pair, texts)
    assert result.cost.forward == sum(calls) and max(calls) >= len(texts)


def test_a_text_gets_the_same_answer_whatever_is_beside_it():
    texts = sentences(10)
    few, all_ = (feint.attack(bag, labelled(texts[:n]), Edits(3), DeepWordBug(queries=40)) for n in (3, 10))
    assert few.adversarial == all_.adversarial[:3] != texts[:3] and all_.rows.forward.max() <= 40


@pytest.mark.parametrize("threat", [TYPOS, Edits(2)], ids=str)
def test_odd_texts(pair, threat):
    texts = [
        "",
        " \n",
        '"good film',
        "caf\u00e9 \u597d\u770b \U0001f600 \u043a\u0438\u043d\u043e good",
        sentences(1, 1000)[0],
        "a" * 300,
    ]
    result = feint.evaluate(pair, texts, threat, effort="quick")
    fooled = np.not_equal(classify(pair, result.adversarial), classify(pair, texts))
    assert result.status.tolist() == np.where(fooled, "broken", "unbroken").tolist() and fooled[4]
    assert result.adversarial[4].endswith(texts[4][300:]) and "cuts 1 text short" in render(result)


@pytest.mark.parametrize("fault", [math.nan, None])
def test_a_failure_is_an_error_for_that_text_alone(fault):
    def model(texts):
        broken = ["cast" in text and text != "good good cast" for text in texts]
        return bag(texts) + np.array([fault * 1 if bad else 0 for bad in broken])[:, None]

    result = feint.evaluate(model, labelled(["good good film", "good good cast", "cast"]), TYPOS, effort="quick")
    assert result.status.tolist() == ["unbroken", "error", "error"]


def test_a_stored_run(pair, home, tmp_path, capsys):
    texts = [f"=SUM(A1) <script>{text}" for text in sentences(4)]
    names = [("negative", "positive")[label] for label in classify(pair, texts)]
    (data := tmp_path / "data.csv").write_text(
        "Review;Sentiment\n" + "\n".join(map("{};{}".format, texts, names, strict=True))
    )
    words = ["evaluate", f"hf:{home}", str(data), "--threat", "words:0.2,0.4,similarity=1.0", "--effort", "quick"]
    out = tmp_path / "run"
    assert main([*words, "--json", "--out", str(out)]) == 0
    told = json.loads(capsys.readouterr().out)
    assert (told["kind"], told["clean_accuracy"]) == ("text", 1) and told["robust_accuracy"] < 1
    assert shlex.split(told["command"])[4:6] == words[3:5] and feint.check(out).passed
    again = feint.evaluate(f"hf:{home}", data, [Words(0.2, similarity=1), TYPOS], effort="quick", out=out)
    assert again.seconds == told["cost"]["seconds"]
    exact = [json.loads(line)["text"] for line in (out / "adversarial/texts.jsonl").read_text().splitlines()]
    safe = [row["text"] for row in csv.DictReader((out / "adversarial/texts.csv").read_text().splitlines())]
    assert exact == again.adversarial and safe == ["'" + text for text in exact]
    page = (out / "report.html").read_text()
    assert "<mark>" in page and "<script>" not in page and "&lt;" in page
    data.write_text(data.read_text() + "\ngood;positive")
    assert main([*words, "--out", str(out)]) == 2


def test_a_pipeline_is_its_model(pair):
    import transformers

    pipeline = transformers.pipeline("text-classification", model=pair[0], tokenizer=pair[1], device="cpu")
    one, two = (feint.attack(model, sentences(3), TYPOS, DeepWordBug()) for model in (pipeline, pair))
    assert one.adversarial == two.adversarial != sentences(3)


def test_only_what_changed_is_marked():
    before, after = marked("a good, long film", "a god, long film too")
    assert [part for part, changed in before if changed] == ["good"]
    assert [part.strip() for part, changed in after if changed] == ["god", "too"]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('sentence\tlabel\n"so good\t1\nsay "no"\t0\n', ['"so good', 'say "no"']),
        ('\ufeffLabel\tText\r\n1\t"a ""b"""\r\n\r\n0\t\r\n', ['a "b"', ""]),
        ('Reviews\nid,text,label\n7,"two\nlines, caf\u00e9",1.0\n,,\n8,NA,0\n', ["two\nlines, caf\u00e9", "NA"]),
    ],
)
def test_files_as_people_save_them(tmp_path, content, texts):
    (path := tmp_path / "data.txt").write_bytes(content.encode())
    corpus = open_corpus(path, None, None)
    assert corpus.texts == texts and corpus.source.labels(np.arange(2)).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\n"good,1\nbad,0\n', "Line 2 .* cannot be read"),
        ("text,label\ngood, really,1\n", "Line 2 .* 3 cells"),
        ("text,label\ngood,1\nbad,\n", "label in line 3"),
        ("good film,1\n", "names no column"),
        ("premise,hypothesis,label\na,b,1\n", "--text"),
        ("text,label\n", "no samples"),
        ("text,label\n,1\n,0\n", "Every text .* is empty"),
    ],
)
def test_files_that_could_be_misread_are_refused(tmp_path, content, message):
    (path := tmp_path / "data.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        feint.evaluate(bag, path, TYPOS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pair: Words(20), "0.2 for 20%"),
        (lambda pair: Edits(0.2), "whole number"),
        (lambda pair: feint.evaluate(pair, ["good"], feint.Linf(0.1)), "words:0.2"),
        (lambda pair: feint.evaluate(pair[0], ["good"], TYPOS), "needs its tokenizer"),
        (lambda pair: feint.evaluate(pair, (["good"], [0, 1]), TYPOS), "one label"),
        (lambda pair: feint.evaluate(pair, (["good"], [5]), TYPOS), "label"),
        (lambda pair: feint.evaluate(pair, ["good", None], TYPOS), "row 1"),
        (lambda pair: feint.evaluate(pair, ["a" * 100_001], TYPOS), "over the limit"),
        (lambda pair: feint.evaluate(pair, ["good"], TYPOS, mean=0.5, std=1), "no mean"),
        (lambda pair: feint.evaluate(bag, ["good"], Words(0.2, neighbours="model")), "no embeddings"),
        (lambda pair: feint.evaluate(lambda texts: torch.rand(len(texts), 2), ["good"], TYPOS), "randomness"),
        (lambda pair: feint.attack(pair, ["good"], TYPOS, PGD()), "DeepWordBug"),
        (lambda pair: feint.attack(bag, ["good"], TYPOS, HotFlip()), "needs gradients"),
        (lambda pair: feint.attack(bag, ["good"], TYPOS, WordSubstitution()), "allows none"),
        (lambda pair: feint.attack(nn.Linear(2, 2), (torch.rand(2, 2), [0, 1]), feint.Linf(0.1), HotFlip()), "Words"),
    ],
)
def test_what_cannot_work_is_refused(pair, call, message):
    with pytest.raises(InputError, match=message):
        call(pair)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda(pair):
    texts, threat = sentences(8), Words(0.4, similarity=0.01, neighbours="model")
    cpu, cuda = (feint.evaluate(pair, texts, threat, device=device) for device in ("cpu", "cuda"))
    assert cuda.status.tolist() == cpu.status.tolist() and cuda.cost.backward > 0
    assert (np.not_equal(classify(pair, cuda.adversarial), cpu.rows.label) == (cuda.status == "broken")).all()
    assert next(pair[0].parameters()).is_cpu


def test_a_logit_within_the_unit_interval_is_not_read_as_a_probability():
    def logit(texts):
        return [0.2 * text.count("good") for text in texts]

    def bounded_logit(texts):
        return [min(score, 0.4) for score in logit(texts)]

    data = ["good good plot", "a good good film"], [1, 1]
    for model in (logit, feint.Model(bounded_logit, output_key="logit")):
        result = feint.evaluate(model, data, feint.Edits(1), effort="quick")
        assert result.clean_accuracy == result.robust_accuracy == 1


def test_a_text_function_with_several_outputs_needs_an_output_key():
    def two_heads(texts):
        return np.zeros((len(texts), 2)), np.array([[0.5, text.count("good")] for text in texts])

    data = ["good good plot", "a good film"], [1, 1]
    with pytest.raises(feint.InputError, match="output_key"):
        feint.evaluate(two_heads, data, feint.Edits(1))
    result = feint.evaluate(feint.Model(two_heads, output_key=1), data, feint.Edits(1), effort="quick")
    assert result.status.tolist() == ["unbroken", "broken"]
