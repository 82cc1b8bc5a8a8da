"""A job for prove.py: the thread limit that `ray job submit` passes on must not apply to Arrow."""

import os

import pyarrow

from recsimu.runtime.threads import configure_process_threads

configure_process_threads()
print("uses every core:", pyarrow.cpu_count() == os.process_cpu_count())
