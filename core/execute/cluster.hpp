// The ranks of a mesh, dealt over a group's processes, and the collectives between them.
#pragma once

#include <map>
#include <shardwright/program.hpp>
#include <tuple>

#include "base/process_group.hpp"
#include "base/thread_pool.hpp"
#include "execute/memory.hpp"
#include "execute/redistribution.hpp"

namespace shardwright {

/// A value's parts, one for each rank of this process. Null where a rank holds none.
using Parts = std::vector<Block>;

/// The values that some ranks hold of a region, with partial ones combined.
struct Held {
  /// The first of them.
  std::int64_t rank = 0;
  Region region;
  HostTensor values;
};

class Cluster {
 public:
  Cluster(Mesh mesh, ProcessGroup& processes, ThreadPool& pool, Memory& memory);

  const Mesh& mesh() const { return mesh_; }
  /// The ranks that this process runs.
  Range local() const { return local_; }
  /// Those of them on one stage.
  Range local_on(std::int64_t stage) const;
  ProcessGroup& processes() const { return processes_; }
  ThreadPool& pool() const { return pool_; }
  Memory& memory() const { return memory_; }

  /// One collective, within the groups along `axes`. `from` and `to` differ in their spec or in their stage, not in
  /// both. Every process calls this.
  Parts communicate(const Parts& parts, const ValueType& from, const ValueType& to,
                    const std::vector<std::string>& axes);
  /// On the first process, every rank's part, replicas included. Every process calls this.
  std::vector<Held> collect(const Parts& parts, const ValueType& type);

 private:
  /// One end of a round of copies.
  struct Side {
    const Parts& parts;
    const ValueType& type;
    std::int64_t first_rank;
  };

  std::size_t process_of(std::int64_t rank) const;
  void run_copies(const std::vector<Redistribution::Copy>& copies, const Redistribution& plan, const Side& from,
                  const Side& to, Reduction reduction);

  Mesh mesh_;
  /// The mesh of one pipeline stage.
  Mesh stage_mesh_;
  ProcessGroup& processes_;
  ThreadPool& pool_;
  Memory& memory_;
  std::vector<std::int64_t> first_ranks_;
  Range local_;
  std::map<std::tuple<Shape, Spec, Spec, std::vector<std::string>>, Redistribution> plans_;
};

/// The whole tensor. Where ranks overlap, the first one's values are taken.
HostTensor assemble(std::vector<Held> parts, const Shape& shape, DType dtype);

}  // namespace shardwright
