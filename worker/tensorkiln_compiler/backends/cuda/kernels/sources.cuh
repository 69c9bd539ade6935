// An operand may be the concatenation of SOURCES tensors along their last axis, each read where it lies.
// SOURCE_ENDS lists the channel at which each ends. A handle is a tensor's address, or its tensor map.

template <typename Handle>
struct Source { Handle handle; int first, width; };

template <typename Handle>
struct Sources {
  Handle handles[SOURCES];

  // The one that has this channel, or else the last.
  INLINE Source<Handle> of(int channel) const {
    constexpr int ends[] = {SOURCE_ENDS};
    Source<Handle> found = {handles[0], 0, ends[0]};
    UNROLL for (int i = 1; i < SOURCES; ++i)
      if (channel >= ends[i - 1]) found = {handles[i], ends[i - 1], ends[i] - ends[i - 1]};
    return found;
  }
};
