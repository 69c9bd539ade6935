"""A small array inside JSON."""

from __future__ import annotations

import base64
import zlib
from typing import Any

from pydantic import BaseModel, Field


class StoredArray(BaseModel):
    dtype: str
    shape: list[int]
    data: str = Field(description="Base64 of zlib: a cache of zeros takes no room")

    @classmethod
    def pack(cls, array: Any) -> StoredArray:
        data = base64.b64encode(zlib.compress(array.tobytes())).decode()
        return cls(dtype=str(array.dtype), shape=list(array.shape), data=data)

    def unpack(self) -> Any:
        import numpy as np

        data = zlib.decompress(base64.b64decode(self.data))
        return np.frombuffer(data, self.dtype).reshape(self.shape)
