"""Tracing opcodes must not crash Python 3.12 while another thread has a trace function."""

from support import run_python


def test_frames_outlive_their_trace_function():
    run_python("""
        import sys, threading
        from xpcompile._core.util.hooks import for_opcodes

        def trace(fn, on_opcode):
            def on_event(frame, event, arg):
                frame.f_trace, frame.f_trace_opcodes = on_event, True
                if event == "opcode" and frame.f_code is inner.__code__:
                    on_opcode()
                return on_event

            hook, release = for_opcodes(on_event)
            sys.settrace(hook)
            try:
                return fn()
            finally:
                release()
                sys.settrace(None)

        def inner():
            return 1

        def outer():
            try:
                return inner() + 1
            except ZeroDivisionError:
                return 0

        def started():
            numbers = (x for x in range(3))
            return numbers, next(numbers)

        is_tracing, done = threading.Event(), threading.Event()
        idle = lambda: is_tracing.set() or done.wait()
        threading.Thread(target=trace, args=(idle, None), daemon=True).start()
        is_tracing.wait()
        assert trace(outer, lambda: 1 / 0) == 0
        assert trace(outer, lambda: sys.settrace(None)) == 2
        assert list(trace(started, None)[0]) == [1, 2]
    """)
