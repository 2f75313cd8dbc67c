"""Short, stable names for values."""

# What `hashlib.blake2b` is, without the 3 ms that hashlib spends on loading OpenSSL.
from _blake2 import blake2b


def digest(*parts: object, chars: int = 8) -> str:
    """For parts whose `ascii()` is the same in every process."""
    return blake2b(ascii(parts).encode(), digest_size=chars // 2).hexdigest()
