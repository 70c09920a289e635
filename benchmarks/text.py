"""Attacks on DistilBERT and SST-2, against TextAttack under the same limits.

pip install --no-deps textattack editdistance lru-dict more-itertools terminaltables
python benchmarks/text.py MATERIAL [--count N]
"""

import argparse
import os
import random
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

import feint
from feint.attacks.text.rules import Rules
from feint.core.words import words
from feint.io.prepare import choose
from feint.io.text.corpus import open_corpus
from feint.io.text.lexicon import load_lexicon

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# TextAttack imports these for recipes that do not run here, and some of them download data.
UNUSED = """flair flair.data flair.models jieba langdetect lemminflect language_tool_python bert_score OpenHowNet pinyin
Levenshtein nltk nltk.corpus nltk.translate nltk.translate.chrf_score num2words word2number""".split()  # noqa: SIM905


def import_textattack(cache: Path):
    (cache / "post_install_check_3").touch()  # or importing it downloads NLTK's corpora
    sys.modules.update({name: mock.MagicMock() for name in UNUSED})
    with mock.patch.dict(os.environ, TA_CACHE_DIR=str(cache)):
        import textattack
    return textattack


def peer(textattack, pair, threat, lexicon, texts, labels):
    """TextAttack's greedy search. Returns how many it broke, its seconds and its queries."""
    net, tokenizer = pair
    constraints = textattack.constraints

    class Unpadded(textattack.models.wrappers.HuggingFaceModelWrapper):
        """Its own wrapper pads every text to 512 tokens, which would make the comparison too easy."""

        def __call__(self, batch):
            with torch.no_grad():
                return net(**tokenizer(batch, padding=True, truncation=True, return_tensors="pt")).logits

    model = Unpadded(net, tokenizer)
    rules, limits = Rules(threat, lexicon, texts), [constraints.pre_transformation.RepeatModification()]

    class Synonyms(textattack.transformations.WordSwap):
        def _get_replacement_words(self, word):
            return rules.synonyms(word)[:15]

    class Share(constraints.Constraint):
        def _check_constraint(self, transformed, reference):
            return len(transformed.all_words_diff(reference)) <= threat.most(len(words(reference.text)))

    if isinstance(threat, feint.Edits):
        # As under Edits, every word may change.
        with mock.patch("nltk.corpus.stopwords.words", return_value=()):
            attack = textattack.attack_recipes.DeepWordBugGao2018.build(model)
        attack.constraints[0].max_edit_distance = int(threat.eps)
    else:
        # It is spared the ranking of words that have no synonyms.
        fixed = {word for text in texts for word in words(text) if not rules.synonyms(word)}
        limits += [constraints.pre_transformation.StopwordModification(fixed), Share(True)]
        goal = textattack.goal_functions.UntargetedClassification(model)
        attack = textattack.Attack(goal, limits, Synonyms(), textattack.search_methods.GreedyWordSwapWIR())
    random.seed(0)
    np.random.seed(0)
    started = time.perf_counter()
    results = [attack.attack(text, label) for text, label in zip(texts, labels, strict=True)]
    broken = sum(isinstance(result, textattack.attack_results.SuccessfulAttackResult) for result in results)
    return broken, time.perf_counter() - started, sum(result.num_queries for result in results)


def ours(pair, threat, attack, texts, labels):
    started = time.perf_counter()
    result = feint.attack(pair, (texts, labels), threat, attack, device="cpu")
    seconds = time.perf_counter() - started
    net, tokenizer = pair
    with torch.no_grad():
        for row in np.flatnonzero(result.status == "broken"):
            assert net(**tokenizer(result.adversarial[row], return_tensors="pt")).logits.argmax() != labels[row]
    return result.counts["broken"], seconds, result.cost.forward, result.samples - result.counts["misclassified"]


def load(material: Path, count: int):
    corpus = open_corpus(material / "sst2" / "dev.tsv", None, None)
    index = choose(len(corpus.texts), "SST-2", count, 0)
    net = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    pair = net, transformers.AutoTokenizer.from_pretrained(NAME)
    return pair, [corpus.texts[row].strip() for row in index], corpus.source.labels(index).astype(int).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("material", type=Path)
    parser.add_argument("--count", type=int, default=40)
    arguments = parser.parse_args()
    if find_spec("textattack") is None:
        parser.error("TextAttack is not installed. See --help.")
    pair, texts, labels = load(arguments.material, arguments.count)
    synonyms = feint.Words(0.2, typos=False)
    lexicon = load_lexicon(synonyms.neighbours, None)
    with tempfile.TemporaryDirectory() as cache:
        textattack = import_textattack(Path(cache))
        print("| Attack | Threat | Right | Broken | TextAttack | Queries | TextAttack | Seconds | TextAttack | Speed |")
        print("|---|---|" + "---:|" * 8)
        for attack, threat in (
            (feint.attacks.DeepWordBug(), feint.Edits(30)),
            (feint.attacks.WordSubstitution(), synonyms),
        ):
            broken, seconds, queries, right = ours(pair, threat, attack, texts, labels)
            theirs = peer(textattack, pair, threat, lexicon, texts, labels)
            cells = [attack.name, threat, right, broken, theirs[0], f"{queries:,}", f"{theirs[2]:,}"]
            cells += [f"{seconds:.1f}", f"{theirs[1]:.1f}", f"{theirs[1] / seconds:.1f}x"]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
