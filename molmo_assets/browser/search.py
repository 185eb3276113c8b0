"""From words to the catalog's own objects and phrases: by meaning with the extra `search`, else as text."""

import os
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL_VARIABLE = "MOLMO_ASSETS_SEARCH_MODEL"
MODEL = "Xenova/all-MiniLM-L6-v2"
MODEL_FILES = ("onnx/model_quantized.onnx", "tokenizer.json")
MOST_NAMES = 20_000

Name = tuple[str, str, int]
"""`object` or `phrase`, the name, and how many episodes have it."""

_PROPOSED = {"object": 6, "phrase": 6}
_LEAST_LIKENESS, _SHARE_OF_BEST = 0.2, 0.7
_AT_ONCE, _MOST_TOKENS = 128, 48
_AS_TEXT = "Words match as text."


class Embedder:
    def __init__(self, model: str) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        weights, vocabulary = (_model_file(model, name) for name in MODEL_FILES)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The filter needs those cores.
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(vocabulary)
        self._tokenizer.enable_truncation(_MOST_TOKENS)
        self._tokenizer.enable_padding()

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A unit vector for each: the mean of its tokens'."""
        encoded = self._tokenizer.encode_batch(list(texts))
        ids, attended = (np.array([getattr(e, name) for e in encoded], np.int64) for name in ("ids", "attention_mask"))
        inputs = {"input_ids": ids, "attention_mask": attended, "token_type_ids": np.zeros_like(ids)}
        tokens = self._session.run(None, {each.name: inputs[each.name] for each in self._session.get_inputs()})[0]
        sums = (tokens * attended[..., None]).sum(axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)


class Search:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._embedder: Embedder | None = None
        self._vectors: dict[str, NDArray[np.float32]] = {}
        has_extra = all(map(find_spec, ("onnxruntime", "tokenizers")))
        self._why_not = None if has_extra else f"{_AS_TEXT} To search by meaning: pip install 'molmo-assets[search]'"

    def propose(self, words: str, names: Sequence[Name]) -> dict[str, Any]:
        """Names that hold the words come first, whatever a model thinks."""
        wanted = words.lower().split()
        found = [each for each in names if all(word in each[1].lower() for word in wanted)]
        with self._lock:
            if names and (embed := self._model()):
                found += self._alike(embed, words, names[:MOST_NAMES])
        objects = {name for kind, name, _ in found if kind == "object"}
        distinct = [each for each in dict.fromkeys(found) if each[0] == "object" or each[1] not in objects]
        proposals = [each for kind, most in _PROPOSED.items() for each in [n for n in distinct if n[0] == kind][:most]]
        return {"proposals": proposals, "note": self._why_not}

    def _alike(self, embed: Embedder, words: str, names: Sequence[Name]) -> list[Name]:
        new = sorted({name for _, name, _ in names} - self._vectors.keys(), key=len)  # Little padding in a batch.
        for batch in (new[start : start + _AT_ONCE] for start in range(0, len(new), _AT_ONCE)):
            self._vectors.update(zip(batch, embed(batch), strict=True))
        likeness = np.stack([self._vectors[name] for _, name, _ in names]) @ embed([words])[0]
        least = max(_LEAST_LIKENESS, _SHARE_OF_BEST * likeness.max())
        return [names[place] for place in np.argsort(-likeness, kind="stable") if likeness[place] >= least]

    def _model(self) -> Embedder | None:
        if self._embedder is None and self._why_not is None:
            model = os.environ.get(MODEL_VARIABLE) or MODEL
            try:
                self._embedder = Embedder(model)
            except Exception as error:  # The hub's client, the runtime and the tokenizer share no narrower kind.
                self._why_not = (
                    f"{_AS_TEXT} The model {model} cannot be loaded ({type(error).__name__}). "
                    f"Start again when the hub can be reached, or set {MODEL_VARIABLE} to a folder with a copy."
                )
        return self._embedder


def _model_file(model: str, name: str) -> str:
    """A copy in the hub's cache is used without asking the hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if (folder := Path(model).expanduser()).is_dir():
        return str(folder / name)
    cached = try_to_load_from_cache(model, name)
    return cached if isinstance(cached, str) else hf_hub_download(model, name)
