// A plan being edited: each cell's run of layers and its choice from that run's menu. Edits can be undone.
#pragma once

#include <vector>

#include "pipeline/search/menus.hpp"
#include "pipeline/search/random.hpp"
#include "pipeline/task_graph.hpp"

namespace shardwright::pipeline {

/// A plan in a form that outlives its menus.
struct Sketch {
  std::vector<int> sizes;
  /// Empty for the leanest of each cell.
  std::vector<int> choices{};
};

/// What a stage holds whatever the plan: the constant, and the head or tail if they are its.
double fixed_memory_mb(const Problem& problem, const TaskGraph& graph, std::size_t stage);

class Draft {
 public:
  struct Cell {
    int first = 0;
    int count = 0;
    const Menu* menu = nullptr;
    int choice = 0;

    const Menu::Choice& chosen() const { return menu->choices[choice]; }
  };

  Draft(const Problem& problem, const TaskGraph& graph, Menus& menus, const Sketch& sketch);

  const Cell& operator[](std::size_t cell) const { return cells_[cell]; }
  Sketch sketch() const;
  StagePlan plan() const;

  double peak_mb(std::size_t stage) const;
  /// The most activations that the cell could keep, with the others of its stage as they are. Negative if none.
  double allowance_mb(std::size_t cell) const;
  void write_durations(std::size_t cell, Durations& durations) const;

  /// Takes a layer from one cell, if it can spare one, and gives one to another; the cells between pass layers along.
  /// Cells whose layers change get the fastest choice that keeps no more for each layer than before.
  void move_layer(std::size_t from, std::size_t to);
  void move_some_layers(Random& random);
  void choose(std::size_t cell, int choice);

  /// The cells that have another menu or choice than at the last keep() or undo(), or had in between.
  const std::vector<std::size_t>& touched() const { return touched_; }
  bool differs(std::size_t cell) const {
    return cells_[cell].menu != kept_[cell].menu || cells_[cell].choice != kept_[cell].choice;
  }
  void keep() { settle(cells_, kept_); }
  void undo() { settle(kept_, cells_); }

 private:
  void reshape(std::size_t cell, int first, int count);
  void touch(std::size_t cell);
  double resident_mb(std::size_t stage) const;
  void settle(const std::vector<Cell>& from, std::vector<Cell>& to);

  const Problem& problem_;
  const TaskGraph& graph_;
  Menus& menus_;
  std::vector<double> fixed_mb_;
  std::vector<Cell> cells_;
  std::vector<Cell> kept_;
  std::vector<std::size_t> touched_;
  /// The cells whose layers were shifted along.
  std::size_t shifted_begin_;
  std::size_t shifted_end_ = 0;
};

}  // namespace shardwright::pipeline
