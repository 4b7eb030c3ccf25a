"""Less host work in an eager step. Each patch computes the same bits as the code it spares."""
