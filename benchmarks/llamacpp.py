"""llama.cpp through its C interface, with none of llama-cpp-python's per-token Python in the way."""

import ctypes
import os

import llama_cpp as lib
import numpy as np

_ignore_log = lib.llama_log_callback(lambda *_: None)
lib.llama_log_set(_ignore_log, None)
lib.llama_backend_init()


def quantize(source, target, kind):
    params = lib.llama_model_quantize_default_params()
    params.ftype = lib.LLAMA_FTYPE_ALL_F32 if kind == "f32" else getattr(lib, f"LLAMA_FTYPE_MOSTLY_{kind}")
    params.allow_requantize = kind == "f32"
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}.")


class Model:
    def __init__(self, path, **settings):
        self.handle = lib.llama_model_load_from_file(
            os.fsencode(path), _set(lib.llama_model_default_params(), settings)
        )
        if not self.handle:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        self.vocab = lib.llama_model_get_vocab(self.handle)
        self.vocab_size = lib.llama_vocab_n_tokens(self.vocab)

    def encode(self, text):
        data = text.encode()
        ids = (lib.llama_token * (4 * len(data) + 8))()
        return ids[: lib.llama_tokenize(self.vocab, data, len(data), ids, len(ids), True, True)]

    def __del__(self):
        lib.llama_model_free(self.handle)


class Context:
    """`rows` sequences of up to `length` tokens. `settings` are fields of `llama_context_params`."""

    def __init__(self, model, rows, length, threads, **settings):
        size = rows * (length + -length % 256)
        sizes = dict(n_ctx=size, n_batch=size, n_seq_max=rows, n_threads=threads, n_threads_batch=threads)
        self.model, self.batch = model, lib.llama_batch_init(size, 0, 1)
        self.handle = lib.llama_init_from_model(
            model.handle, _set(lib.llama_context_default_params(), sizes | settings)
        )
        if not self.handle:
            raise RuntimeError(f"llama.cpp refused the settings {sizes | settings}.")

    def trim(self, length):
        lib.llama_memory_seq_rm(lib.llama_get_memory(self.handle), -1, length, -1)

    def feed(self, rows, start, every=False):
        """Put each row's tokens at `start`. Gives a view of the logits of each row's last token, or of every token."""
        if start == 0:
            lib.llama_memory_clear(lib.llama_get_memory(self.handle), False)
        batch, count = self.batch, 0
        for row, tokens in enumerate(rows):
            for offset, token in enumerate(tokens):
                batch.token[count], batch.pos[count] = token, start + offset
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, row
                batch.logits[count] = every or offset == len(tokens) - 1
                count += 1
        batch.n_tokens = count
        if status := lib.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode gave {status}.")
        shape = (count if every else len(rows), self.model.vocab_size)
        return np.ctypeslib.as_array(lib.llama_get_logits(self.handle), shape)

    def __del__(self):
        lib.llama_batch_free(self.batch)
        lib.llama_free(self.handle)


def _set(params, settings):
    for name, value in settings.items():
        getattr(params, name)  # ctypes would accept a misspelt field silently.
        setattr(params, name, value)
    return params
