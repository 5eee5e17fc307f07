//! The units in which an arena is measured.

/// The unit of extents, whatever the machine's page size is.
pub(crate) const PAGE: usize = 4096;
/// The unit of blocks: each starts on a multiple of it.
pub(crate) const LINE: usize = 64;
/// The bits that number a line, which make 16 TiB the bound on an arena.
pub(crate) const LINE_BITS: u32 = 38;
/// Every process maps an arena at a multiple of this, so it is the largest alignment of a block.
pub(crate) const MAX_ALIGN: usize = 2 << 20;
