#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "report/describe.hpp"
#include "report/page_parts.hpp"

// The heat map of where in a tensor the error lies.
namespace rankwise::report {
namespace {

constexpr double kMapLeft = 64;
constexpr double kMapTop = 26;
constexpr double kMapWidth = 780;
constexpr double kLegendLeft = 876;
constexpr double kLine = 18;

// One shade for each decade below the largest error. The last shade also covers everything smaller.
constexpr std::array kShades{"#a51d1d", "#e0552f", "#f59b55", "#fbcf93", "#fdeed6"};
constexpr const char* kNotFinite = "#3b0a57";
constexpr const char* kEqual = "#ffffff";
constexpr const char* kNotCompared = "#c4c9d0";

struct Box {
  double x;
  double y;
  double width;
  double height;

  [[nodiscard]] bool overlaps(const Box& other) const {
    return x < other.x + other.width && other.x < x + width && y < other.y + other.height && other.y < y + height;
  }
};

std::string rect(const Box& box, const std::string& attributes, const std::string& title) {
  return fmt::format(R"(<rect {} x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"><title>{}</title></rect>)",
                     attributes, box.x, box.y, box.width, box.height, title);
}

double largest_finite(const std::vector<double>& cells) {
  double largest = 0;
  for (const double cell : cells) {
    largest = std::isfinite(cell) ? std::max(largest, cell) : largest;
  }
  return largest;
}

const char* colour_of(double cell, double largest) {
  if (cell <= 0) {
    return cell < 0 ? kNotCompared : kEqual;
  }
  if (!std::isfinite(cell)) {
    return kNotFinite;
  }
  return kShades[static_cast<size_t>(std::min(std::log10(largest / cell), static_cast<double>(kShades.size() - 1)))];
}

std::string draw_cells(const ErrorMap& map, double height, double largest) {
  const double cell_width = kMapWidth / map.grid_columns;
  const double cell_height = height / map.grid_rows;
  std::string svg = R"(<g shape-rendering="crispEdges">)";
  auto next = map.cells.begin();
  for (int row = 0; row < map.grid_rows; ++row) {
    for (int column = 0; column < map.grid_columns; ++column) {
      const double cell = *next++;
      // The slight overlap closes the seams that rounded coordinates would leave.
      const Box box{kMapLeft + (column * cell_width), kMapTop + (row * cell_height), cell_width + 0.2,
                    cell_height + 0.2};
      svg += rect(box, fmt::format(R"(class="cell" fill="{}")", colour_of(cell, largest)),
                  cell < 0 ? "not compared" : describe_number(cell));
    }
  }
  return svg + "</g>";
}

std::string draw_shards(const ErrorMap& map, double height) {
  const double per_column = kMapWidth / static_cast<double>(map.columns);
  const double per_row = height / static_cast<double>(map.rows);
  std::string borders;
  std::string labels;
  std::vector<Box> taken;
  for (const ErrorMap::Shard& shard : map.shards) {
    const Box box{kMapLeft + (static_cast<double>(shard.column_begin) * per_column),
                  kMapTop + (static_cast<double>(shard.row_begin) * per_row),
                  static_cast<double>(shard.column_end - shard.column_begin) * per_column,
                  static_cast<double>(shard.row_end - shard.row_begin) * per_row};
    if (box.width <= 0 || box.height <= 0) {
      continue;
    }
    std::string name = describe_ranks(shard.ranks);
    borders += rect(box, R"(class="shard")",
                    fmt::format("{}: rows {}-{}, columns {}-{}", name, shard.row_begin, shard.row_end - 1,
                                shard.column_begin, shard.column_end - 1));
    const auto width_of = [](const std::string& text) { return (7 * static_cast<double>(text.size())) + 8; };
    if (width_of(name) > box.width) {
      name.erase(0, name.find(' ') + 1);
    }
    // The bounding boxes of interleaved shards overlap, so a label moves down until it is clear of the others.
    Box label{box.x + 2, box.y + 2, width_of(name), kLine - 3};
    while (std::ranges::any_of(taken, [&](const Box& other) { return label.overlaps(other); })) {
      label.y += kLine;
    }
    if (label.y < box.y + box.height) {
      taken.push_back(label);
      labels += rect(label, R"(class="tag" rx="3")", describe_ranks(shard.ranks));
      labels += fmt::format(R"(<text class="rank" x="{:.1f}" y="{:.1f}" text-anchor="middle">{}</text>)",
                            label.x + (label.width / 2), label.y + 12, name);
    }
  }
  return borders + labels;
}

std::string draw_axes(const ErrorMap& map, double height) {
  std::string svg = fmt::format(R"(<rect class="frame" x="{}" y="{}" width="{}" height="{}"/>)", kMapLeft, kMapTop,
                                kMapWidth, height);
  const auto label = [&](double x, double y, const char* anchor, const std::string& text) {
    svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="{}">{}</text>)", x, y, anchor, text);
  };
  label(kMapLeft, kMapTop - 8, "start", "column 0");
  label(kMapLeft - 8, kMapTop + 12, "end", "row 0");
  if (map.columns > 1) {
    label(kMapLeft + kMapWidth, kMapTop - 8, "end", std::to_string(map.columns - 1));
  }
  if (map.rows > 1) {
    label(kMapLeft - 8, kMapTop + height - 2, "end", std::to_string(map.rows - 1));
  }
  return svg;
}

std::string draw_legend(double largest) {
  std::string svg;
  double y = kMapTop;
  const auto entry = [&](const char* colour, const std::string& text) {
    svg += fmt::format(R"(<rect class="key" x="{}" y="{}" width="14" height="14" fill="{}"/>)"
                       R"(<text x="{}" y="{}">{}</text>)",
                       kLegendLeft, y, colour, kLegendLeft + 22, y + 11, text);
    y += kLine;
  };
  entry(kNotFinite, "not finite");
  if (largest > 0) {
    for (const char* shade : kShades) {
      entry(shade, "up to " + describe_number(largest));
      largest /= 10;
    }
  }
  entry(kEqual, "equal");
  entry(kNotCompared, "not compared");
  return svg;
}

}  // namespace

std::string render_heat_map(const ErrorMap& map) {
  if (map.rows < 1 || map.columns < 1 || map.grid_rows < 1 || map.grid_columns < 1 ||
      std::cmp_not_equal(map.cells.size(), std::int64_t{map.grid_rows} * map.grid_columns)) {
    return {};
  }
  const double height = std::clamp(map.grid_rows * 24.0, 8 * kLine, 320.0);
  const double largest = largest_finite(map.cells);
  return fmt::format(
      R"(<svg id="heat-map" viewBox="0 0 1040 {}" role="img" aria-label="Where the error lies">{}{}{}{}</svg>)"
      "\n<p class=\"caption\">The tensor as a {} &times; {} matrix. A cell shows its largest error over the tensor's "
      "root mean square.{}</p>\n",
      kMapTop + height + kLine, draw_cells(map, height, largest), draw_axes(map, height), draw_shards(map, height),
      draw_legend(largest), map.rows, map.columns, map.shards.empty() ? "" : " Outlines bound what each rank holds.");
}

}  // namespace rankwise::report
