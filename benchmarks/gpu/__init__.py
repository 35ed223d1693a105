"""What `make gpu` runs: the build, the tests and the benchmarks, within a limit on the whole.

Most of the time goes into compiling. So after the build, the tests run beside processes that
compile for the benchmarks. Then the benchmarks have the GPU to themselves, headline cases first.

The process that leads imports neither torch nor scanfuse, so that no fault of theirs can stop it.
"""
