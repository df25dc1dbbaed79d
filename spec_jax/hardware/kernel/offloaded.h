// Products with matrices that stay on disk. They are made a few panels at a time, by the code that
// a matrix in memory goes through, so the bits are the same.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "disk_reader.h"
#include "linear.h"

namespace spec_jax {

// As on_disk.py lays it out.
struct MatrixInFile {
  int64_t offset, panels, panel_bytes, format;
};

struct OffloadedMatrix {
  std::shared_ptr<DiskReader> reader;  // Null if the matrix has been forgotten.
  Format format;
  int first_piece;
  int64_t piece_columns;
};

// By the handles that XLA passes. A file is closed when its last matrix is forgotten.
class OffloadedMatrices {
 public:
  void Add(int file, const char* path, const std::vector<MatrixInFile>& matrices,
           int64_t piece_bytes, int buffers, int32_t* handles) {
    std::vector<Piece> pieces;
    std::vector<OffloadedMatrix> added;
    for (const auto& [offset, panels, panel_bytes, format] : matrices) {
      const int64_t together = piece_bytes / panel_bytes;
      added.push_back({nullptr, Format(format), int(pieces.size()), together * kPanel});
      for (int64_t first = 0; first < panels; first += together) {
        const int64_t count = std::min(together, panels - first);
        pieces.push_back({offset + first * panel_bytes, count * panel_bytes});
      }
    }
    const auto reader = std::make_shared<DiskReader>(file, path, pieces, piece_bytes, buffers);
    std::lock_guard<std::mutex> lock(mutex_);
    for (OffloadedMatrix& matrix : added) {
      matrix.reader = reader;
      matrices_[*handles++ = ++last_handle_] = matrix;
    }
  }

  OffloadedMatrix Find(int32_t handle) {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto found = matrices_.find(handle);
    return found == matrices_.end() ? OffloadedMatrix{} : found->second;
  }

  void Forget(int32_t handle) {
    const OffloadedMatrix last = Find(handle);  // So that a reader is not closed under the lock.
    std::lock_guard<std::mutex> lock(mutex_);
    matrices_.erase(handle);
  }

 private:
  std::mutex mutex_;
  std::map<int32_t, OffloadedMatrix> matrices_;
  int32_t last_handle_ = 0;
};

// `Linear`, with `matrix` as the product's panels and format. Returns why it failed, or "".
inline std::string LinearFromDisk(Pool& pool, const Input& input, const Product& whole,
                                  const OffloadedMatrix& matrix) {
  if (!matrix.reader) return "the model that these offloaded weights belong to has been freed";
  int piece = matrix.first_piece;
  for (int64_t first = 0; first < whole.columns; first += matrix.piece_columns) {
    const auto from_first = [&](auto* values) { return values ? values + first : nullptr; };
    const std::string failure = matrix.reader->With(piece++, [&](const void* panels) {
      Linear(pool, input,
             {{matrix.format, panels, from_first(whole.scales), from_first(whole.bias),
               whole.activation, from_first(whole.residual), whole.output + first,
               std::min(matrix.piece_columns, whole.columns - first), whole.stride}});
    });
    if (failure != "") return failure;
  }
  return "";
}

}  // namespace spec_jax
