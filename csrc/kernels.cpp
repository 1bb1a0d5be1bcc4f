#include "kernels.h"

namespace lasar::LASAR_ISA {

// Constant, so that loading the module runs none of this instruction set's code.
#define X(name) name,
extern constinit const Kernels kernels{LASAR_KERNELS(X)};
#undef X

}  // namespace lasar::LASAR_ISA
