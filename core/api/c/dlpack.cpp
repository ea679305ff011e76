// Memory that is lent through DLPack. The borrower may give it back from any thread, even after Python has shut down,
// which is why this is not written in Python.
#include <memory>
#include <shardwright/checked.hpp>
#include <shardwright/region.hpp>
#include <utility>

#include "api/c/binding.hpp"
#include "api/c/guard.hpp"
#include "execute/memory.hpp"

using namespace shardwright;
using namespace shardwright::capi;

struct sw_memory {
  Block block;
  std::size_t bytes;
};

namespace {

// These three are laid out as DLPack 1.0 fixes them.
struct Tensor {
  void* data;
  std::int32_t device_type = 1;  // The CPU.
  std::int32_t device_id = 0;
  std::int32_t dims;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset = 0;
};

struct Managed {
  Tensor tensor;
  void* context;
  void (*deleter)(Managed*);
};

struct ManagedVersioned {
  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context;
  void (*deleter)(ManagedVersioned*);
  std::uint64_t flags = 0;
  Tensor tensor;
};

struct Loan {
  Block block;
  Shape shape;
  Shape strides;
  Managed managed{};
  ManagedVersioned versioned{};
};

template <class T>
void end_loan(T* lent) {
  delete static_cast<Loan*>(lent->context);
}

}  // namespace

sw_error* sw_internal_memory_create(size_t bytes, sw_memory** memory, void** data) {
  return guarded([&] {
    sw_memory*& made = result(memory, "memory");
    void*& address = result(data, "data");
    made = new sw_memory{lone_block(bytes), bytes};
    address = made->block.get();
  });
}

void sw_internal_memory_destroy(sw_memory* memory) { delete memory; }

sw_error* sw_internal_memory_lend(const sw_memory* memory, int code, int bits, const int64_t* shape, size_t dims,
                                  int versioned, void** tensor) {
  return guarded([&] {
    void*& lent = result(tensor, "tensor");
    auto loan =
        std::make_unique<Loan>(Loan{given(memory, "memory")->block,
                                    dims == 0 ? Shape{} : Shape(given(shape, "shape"), shape + dims), Shape(dims, 1)});
    if (bits % 8 != 0 || std::cmp_not_equal(checked_multiply(count(loan->shape), bits / 8), memory->bytes))
      throw Error("the shape and the dtype do not fill the memory");
    for (std::size_t d = dims; d-- > 1;) loan->strides[d - 1] = loan->strides[d] * loan->shape[d];
    const Tensor described{.data = loan->block.get(),
                           .dims = static_cast<std::int32_t>(dims),
                           .code = static_cast<std::uint8_t>(code),
                           .bits = static_cast<std::uint8_t>(bits),
                           .shape = loan->shape.data(),
                           .strides = loan->strides.data()};
    loan->managed = {described, loan.get(), end_loan};
    loan->versioned = {.context = loan.get(), .deleter = end_loan, .tensor = described};
    Loan* kept = loan.release();
    lent = versioned != 0 ? static_cast<void*>(&kept->versioned) : &kept->managed;
  });
}
