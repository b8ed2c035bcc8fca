"""Importing the package changes nothing about the process."""

from support import run_python

WATCHED_IMPORTS = """
    import atexit, importlib, multiprocessing.util, os, pkgutil, signal, sys, threading

    def watch(module, name):
        real = getattr(module, name)

        def report(*args, **keywords):
            frame = sys._getframe(1)
            while frame.f_code.co_name != "<module>":
                frame = frame.f_back
            if frame.f_globals["__name__"].startswith("ckptkeeper"):  # not an import of JAX's or of another library's
                print(frame.f_globals["__name__"], "calls", name)
            return real(*args, **keywords)

        setattr(module, name, report)

    for module, names in {
        atexit: ["register"],
        os: ["register_at_fork", "putenv", "unsetenv"],
        signal: ["signal", "pthread_sigmask", "set_wakeup_fd"],
        multiprocessing.util: ["register_after_fork"],
        multiprocessing.util.Finalize: ["__init__"],
        threading.Thread: ["start"],
    }.items():
        for name in names:
            watch(module, name)

    environment = dict(os.environ)
    import ckptkeeper
    assert dict(os.environ) == environment and "jax" not in sys.modules
    import orbax.checkpoint
    left_out = ["ckptkeeper.__main__"] + ([] if hasattr(orbax.checkpoint.v1, "save") else ["ckptkeeper.orbax.v1"])
    for found in pkgutil.walk_packages(ckptkeeper.__path__, "ckptkeeper."):
        if found.name not in left_out:
            importlib.import_module(found.name)
    exec("atexit.register(int)", {"__name__": "ckptkeeper.control", "atexit": atexit})
"""


def test_no_module_installs_a_hook_or_changes_the_environment():
    assert run_python(WATCHED_IMPORTS)[0].splitlines() == ["ckptkeeper.control calls register"]
