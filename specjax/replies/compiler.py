"""Compiling a grammar to an llguidance matcher, which says which of a model's tokens may come next."""

from __future__ import annotations

import functools
import subprocess
import sys
import threading
from collections.abc import Collection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from specjax.checkpoint import Tokenizer
from specjax.errors import InputError

# The time that a large grammar gets to compile in a subprocess.
TRIAL_SECONDS = 5

# A verbose error would quote the model's output, which must never be logged.
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_SAFE_SIZE = 4096  # A grammar of this many characters cannot nest deeply enough to overflow a stack.
_TRIAL = """
import sys, threading, llguidance
threading.stack_size(2 << 20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
"""


class Compiler:
    """Compiles grammars for one model's vocabulary, and caches the most recent ones.

    Any thread may use it. llguidance releases the GIL while it compiles a grammar.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._compiled = functools.lru_cache(32)(self._compile)

    def vocabulary(self) -> LLTokenizer:
        """Return llguidance's form of the tokenizer, building it on the first call.

        Building it holds the GIL for a second or so, so a server calls this before it takes requests.
        """
        with self._lock:
            if self._vocabulary is None:
                if not self._eos_ids:
                    raise InputError("this model names no end-of-text token, which a grammar needs")
                try:
                    self._vocabulary = LLTokenizer(self._tokenizer.to_json(), self._vocab_size, self._eos_ids)
                except ValueError as error:
                    raise InputError(f"llguidance cannot read this model's tokenizer: {error}") from None
            return self._vocabulary

    def matcher(self, grammar: str) -> LLMatcher:
        """Return a new matcher at the start of `grammar`, which `Grammar.dump` has written."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        if len(grammar) > _MAX_SAFE_SIZE:
            _validate_in_subprocess(grammar)
        matcher = LLMatcher(self.vocabulary(), grammar, log_level=0, limits=_LIMITS)
        mask = matcher.compute_bitmask()  # Some faults in a grammar show only when a mask is computed.
        reason = matcher.get_error().replace("<non-verbose/>", "").partition("<backtrace>")[0]
        if reason.startswith("NoExtension") or not (reason or any(mask)):
            raise InputError("no text can match it")
        if reason:
            if "coerce_one_of" in reason:
                raise InputError("oneOf works only where its options cannot overlap, so use anyOf")
            lines = (line.strip() for line in reason.splitlines())
            raise InputError(" ".join(line[:160] for line in lines if line.strip("^"))[:400])
        return matcher


def _validate_in_subprocess(grammar: str) -> None:
    """Compile a grammar in another process first, and raise `InputError` if that fails or is too slow.

    llguidance cannot be interrupted, and a long chain of rules overflows its stack, which kills the process.
    """
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"it takes over {TRIAL_SECONDS} s to compile") from None
    if trial.returncode:
        detail = trial.stderr.decode(errors="replace").strip()[-200:]
        raise InputError(f"its trial failed: {detail}" if trial.returncode == 1 else "it nests too deeply")
