"""The methods by which `torch.distributed.checkpoint` asks a tensor for its boxes."""

from typing import Any

import torch

from instep._sharding.layout import Layout, box, locally


class Checkpointable:
    """That package takes a second to import, so each method imports what it needs."""

    _instep_layout: Layout

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        pieces = self._instep_layout.pieces
        return [ChunkStorageMetadata(torch.Size(x.start), torch.Size(x.shape)) for x in pieces]

    def __create_write_items__(self, name: str, tensor: torch.Tensor) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(tensor)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, tensor.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self: Any, index: Any) -> Any:
        piece = next(x for x in self._instep_layout.pieces if x.start == tuple(index.offset))
        with locally():
            return self.detach()[box(piece.local_start, piece.shape)]
