from scanfuse.backends import use_backend
from scanfuse.ops.scan import selective_scan
from scanfuse.ops.scan_2d import selective_scan_2d
