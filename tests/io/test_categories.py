"""COCO categories are never mapped to a model's named classes by id."""

import pytest

from feint import InputError
from feint.io.scenes.categories import numbering

CATEGORIES = {1: "cat", 2: "dog"}


def test_names_decide():
    assert numbering(CATEGORIES, ["Dog", "Cat"], 2) == ({1: 1, 2: 0}, [])


def test_unmatched_names_are_refused():
    with pytest.raises(InputError, match="class_names"):
        numbering(CATEGORIES, ["background", "Hund", "Katze"], 3)


@pytest.mark.parametrize("names", [None, ["LABEL_0", "LABEL_1", "LABEL_2"]])
def test_ids_are_the_classes_of_a_model_without_names(names):
    assert numbering(CATEGORIES, names, 3) == ({1: 1, 2: 2}, [])
