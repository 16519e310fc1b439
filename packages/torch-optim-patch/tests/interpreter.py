"""Halves the cost of flashoptim's kernels in Triton's interpreter, without changing a result."""

from contextlib import suppress
from dataclasses import replace


def speed_up_triton():
    # These are private names. A Triton without them is only slower.
    with suppress(AttributeError, ImportError, TypeError):
        from triton.runtime import interpreter

        _patch_the_language_once_per_launch(interpreter)
        # The overflow checks compute conditions for assertions that are off.
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)


def _patch_the_language_once_per_launch(interpreter):
    """Triton patches `triton.language` again for each function that a kernel calls."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None  # only the result of a launch's first call is used
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched_modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
