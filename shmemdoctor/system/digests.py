"""Makes the digests that name kernels, cache entries and files."""

import hashlib


def digest(content: str | bytes) -> str:
    """Returns the SHA-256 in hex. Fixes files and baselines store these, so the result must never change."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()
