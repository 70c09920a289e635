"""A CTC model with its processor."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from feint.core.errors import InputError
from feint.core.limits import reserve_queries
from feint.core.sound import is_punctuation, tidy
from feint.io.models import hf
from feint.io.models.weights import Weights

_VARIANCE_FLOOR = 1e-7  # that of transformers' feature extractor


@dataclass
class Recogniser:
    """It hears one clip at a time, since padding changes what a model without an attention mask hears."""

    net: Any
    extractor: Any
    tokenizer: Any

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch refuses to pickle a layer with weight norm, so a copy goes with those weights worked out."""
        net = copy.deepcopy(self.net)
        for layer in list(filter(parametrize.is_parametrized, net.modules())):
            weights = {name: nn.Parameter(getattr(layer, name).detach()) for name in layer.parametrizations}
            # `remove_parametrizations` would change the class, which the copy shares with the user's layer.
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            del layer.parametrizations
            layer._parameters.update(weights)
        return vars(self) | {"net": net}

    @property
    def rate(self) -> int:
        return int(self.extractor.sampling_rate)

    @property
    def blank(self) -> int:
        return int(self.tokenizer.pad_token_id)

    @cached_property
    def delimiter(self) -> int | None:
        """The token between words, if there is one."""
        return self.tokenizer.get_vocab().get(getattr(self.tokenizer, "word_delimiter_token", None))

    def frames(self, length: int) -> int:
        """How many tokens it gives for a clip of this many samples."""
        return int(self.net._get_feat_extract_output_lengths(length))

    def scores(self, x: Tensor) -> Tensor:
        """The scores of one clip, shaped (frames, tokens), by way of the model's own processor."""
        inputs = self.extractor(x.detach().cpu().numpy(), sampling_rate=self.rate, return_tensors="pt")
        reserve_queries(1)
        with torch.no_grad():
            return self.net(**inputs.to(self.net.device, self.net.dtype)).logits[0].float()

    def forward(self, x: Tensor) -> Tensor:
        """The same for a batch of clips of one length, with gradients."""
        reserve_queries(len(x))
        return self.net(self.normalise(x).to(self.net.dtype)).logits.float()

    def normalise(self, x: Tensor) -> Tensor:
        wanted = getattr(self.extractor, "do_normalize", False)
        return functional.layer_norm(x, x.shape[1:], eps=_VARIANCE_FLOOR) if wanted else x

    def decode(self, path: list[int]) -> str:
        """The transcript for one token in each frame."""
        return self.tokenizer.decode(path)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def spell(self, phrase: str) -> str:
        """`phrase` as the model would write it: in its letter case, and without the punctuation that it lacks."""
        letters = []
        for letter in tidy(phrase):
            known = next(filter(self._writes, (letter, letter.upper(), letter.lower())), None)
            if known is None and letter != " " and (not is_punctuation(letter) or letter in "#%&@"):
                raise InputError(f"The model cannot write {letter!r}, in the target {phrase!r:.60}. Spell it out.")
            letters.append(known or ("" if letter == "'" else " "))
        if not (text := tidy("".join(letters))):
            raise InputError(f"The target {phrase!r:.60} has no words. Give a phrase, or an empty target for none.")
        return self.decode([token for one in self.encode(text) for token in (one, self.blank)])

    def _writes(self, letter: str) -> bool:
        tokens = self.encode(letter)
        special = (self.tokenizer.unk_token_id, self.blank, self.delimiter)
        return bool(tokens) and all(token not in special and token < self.net.config.vocab_size for token in tokens)


def is_pair(model: Any) -> bool:
    """Whether it is a model with a processor for sound."""
    return isinstance(model, tuple | list) and len(model) == 2 and hasattr(model[1], "feature_extractor")


def load_recogniser(model: Any, weights: Weights) -> Recogniser:
    """From `hf:NAME`, or a (model, processor) pair."""
    if (name := hf.name_of(model)) is not None:
        net = hf.load_net(name, "AutoModelForCTC", "transcribe speech", weights)
        parts = [hf.load_processor(name, auto) for auto in ("AutoFeatureExtractor", "AutoTokenizer")]
    elif weights is not None:
        raise InputError("Weights are loaded into an hf: model. Load them into your own before you give it.")
    else:
        net, parts = model[0], [model[1].feature_extractor, getattr(model[1], "tokenizer", None)]
    hears = isinstance(net, nn.Module) and hasattr(net, "_get_feat_extract_output_lengths")
    is_ctc = any(kind.__name__.endswith("ForCTC") for kind in type(net).__mro__)
    if not (hears and is_ctc and parts[1] is not None) or parts[0].model_input_names[0] != "input_values":
        raise InputError(
            f"{type(net).__name__} is not a CTC model that takes the waveform itself, with its processor. "
            "Choose one such as wav2vec2, HuBERT or WavLM."
        )
    return Recogniser(net, *parts)
