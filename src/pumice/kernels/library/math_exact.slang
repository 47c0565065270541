// Arithmetic that a driver may not merge with the operations that made its operands, or fold away.
//
// Plain operators leave it free to fuse a product into a sum, and to simplify x - (x - 1). These are for where that
// would matter, and nowhere else: in Metal's language each is a call that is never optimised.

namespace math
{

#define EXACT(name, Op)                                                                                       \
    [ForceInline] float name(float a, float b)                                                                \
    {                                                                                                         \
        return spirv_asm { %r:$$float = Op $a $b; OpDecorate %r NoContraction; result:$$float = OpCopyObject %r }; \
    }

EXACT(exact_add, OpFAdd)
EXACT(exact_sub, OpFSub)
EXACT(exact_mul, OpFMul)

}
