#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "report/describe.hpp"
#include "report/escape.hpp"
#include "report/page_parts.hpp"

// The chart of each tensor's error in order of execution.
namespace rankwise::report {
namespace {

constexpr double kLeft = 56;
constexpr double kRight = 1030;
constexpr double kTop = 24;
constexpr double kInfinityLine = 38;
constexpr double kScaleTop = 62;
constexpr double kScaleBottom = 282;
constexpr double kZeroLine = 306;
constexpr double kBottom = 320;
constexpr size_t kMaxColumns = 480;

/// Whole decades on a logarithmic axis. Zero and infinity have lines of their own outside it.
struct Scale {
  int low = -8;
  int high = 0;

  [[nodiscard]] double y_of_decade(double decade) const {
    return kScaleBottom - ((decade - low) / (high - low) * (kScaleBottom - kScaleTop));
  }
  [[nodiscard]] double y_of(double value) const {
    if (!std::isfinite(value)) {
      return kInfinityLine;
    }
    return value > 0 ? y_of_decade(std::log10(value)) : kZeroLine;
  }
};

/// Neighbouring tensors that share one position on the x axis. Only the worst of them is drawn.
struct Column {
  const TensorRow* worst;
  double left;
  double right;
};

double x_of(size_t index, size_t count) {
  return kLeft + ((kRight - kLeft) * static_cast<double>(index) / static_cast<double>(count));
}

std::pair<bool, double> severity(const TensorRow& row) {
  if (!std::isfinite(row.error)) {
    return {row.wrong, std::numeric_limits<double>::infinity()};
  }
  return {row.wrong, row.limit > 0 ? row.error / row.limit : row.error};
}

std::vector<Column> chart_columns(const std::vector<TensorRow>& rows) {
  const size_t count = std::min(rows.size(), kMaxColumns);
  std::vector<Column> columns;
  columns.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const size_t begin = i * rows.size() / count;
    const size_t end = (i + 1) * rows.size() / count;
    const auto worst = std::ranges::max_element(rows.begin() + begin, rows.begin() + end, {}, severity);
    columns.push_back({&*worst, x_of(begin, rows.size()), x_of(end, rows.size())});
  }
  return columns;
}

Scale scale_of(const std::vector<TensorRow>& rows) {
  double smallest = std::numeric_limits<double>::infinity();
  double largest = 0;
  for (const TensorRow& row : rows) {
    for (const double value : {row.error, row.noise, row.limit}) {
      if (std::isfinite(value) && value > 0) {
        smallest = std::min(smallest, value);
        largest = std::max(largest, value);
      }
    }
  }
  if (largest == 0) {
    return {};
  }
  return {static_cast<int>(std::floor(std::log10(smallest))), static_cast<int>(std::floor(std::log10(largest))) + 1};
}

std::string grid_line(double y, const std::string& label) {
  return fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
                     kLeft, y, kRight, kLeft - 8, y + 4, label);
}

std::string draw_axis(const Scale& scale) {
  std::string svg = grid_line(kInfinityLine, "inf") + grid_line(kZeroLine, "0");
  const int stride = ((scale.high - scale.low) / 12) + 1;
  for (int decade = scale.high; decade >= scale.low; decade -= stride) {
    svg += grid_line(scale.y_of_decade(decade), decade == 0 ? "1" : fmt::format("1e{}", decade));
  }
  return svg;
}

std::string draw_steps(const std::vector<TensorRow>& rows) {
  constexpr double kLabelWidth = 64;
  std::string svg;
  double label_end = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const double x = x_of(i, rows.size());
    if ((i == 0 || rows[i].step != rows[i - 1].step) && x >= label_end) {
      svg += fmt::format(R"(<path class="step" d="M{:.1f} 6V{}"/><text x="{:.1f}" y="17">step {}</text>)", x, kBottom,
                         x + 5, rows[i].step);
      label_end = x + kLabelWidth;
    }
  }
  return svg;
}

std::string draw_phases(const std::vector<Column>& columns) {
  std::string svg;
  for (size_t first = 0, last = 0; first < columns.size(); first = ++last) {
    const Phase phase = columns[first].worst->phase;
    while (last + 1 < columns.size() && columns[last + 1].worst->phase == phase) {
      ++last;
    }
    const double left = columns[first].left;
    const double width = columns[last].right - left;
    const std::string name = to_string(phase);
    svg += fmt::format(R"(<rect class="{0}" x="{1:.1f}" y="{2}" width="{3:.1f}" height="20"><title>{0}</title></rect>)",
                       name, left, kBottom, width);
    if (width > 7.5 * static_cast<double>(name.size())) {
      svg += fmt::format(R"(<text class="phase" x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", left + (width / 2),
                         kBottom + 14, name);
    }
  }
  return svg;
}

std::string draw_thresholds(const std::vector<Column>& columns, const Scale& scale) {
  std::string noise;
  std::string limit;
  for (const auto& [row, left, right] : columns) {
    if (row->noise > 0) {
      noise += fmt::format("M{0:.1f} {1}V{2:.1f}H{3:.1f}V{1}z", left, kScaleBottom, scale.y_of(row->noise), right);
    }
    if (row->limit > 0) {
      limit += fmt::format("M{:.1f} {:.1f}H{:.1f}", left, scale.y_of(row->limit), right);
    }
  }
  return fmt::format(R"(<path class="noise" d="{}"/><path class="limit" d="{}"/>)", noise, limit);
}

std::string draw_errors(const std::vector<Column>& columns, const Scale& scale) {
  const double radius = columns.size() > 200 ? 1.8 : 3.0;
  std::string svg;
  for (const auto& [row, left, right] : columns) {
    svg += fmt::format(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="{}">)", row->wrong ? "wrong" : "right",
                       (left + right) / 2, scale.y_of(row->error), radius);
    svg += fmt::format("<title>step {}, {}: {}\nerror {}, noise {}, limit {}</title></circle>", row->step,
                       to_string(row->phase), escape_html(row->name), describe_number(row->error),
                       describe_number(row->noise), describe_number(row->limit));
  }
  return svg;
}

std::string draw_first_finding(const Report& report, const Scale& scale) {
  if (report.findings.empty()) {
    return {};
  }
  const Finding& first = report.findings.front();
  const auto row = std::ranges::find_if(report.tensors, [&](const TensorRow& candidate) {
    return candidate.wrong && first.step == candidate.step && first.phase == candidate.phase &&
           (first.name == candidate.name || candidate.name == first.name + " of " + first.model);
  });
  if (row == report.tensors.end()) {
    return {};
  }
  const auto index = static_cast<size_t>(row - report.tensors.begin());
  const double x = x_of((2 * index) + 1, 2 * report.tensors.size());
  const double y = scale.y_of(row->error);
  // The points after the first finding are usually wrong too, so its label goes on the left if there is room.
  const bool leftwards = x > kLeft + 90;
  return fmt::format(R"(<circle id="first-wrong" cx="{:.1f}" cy="{:.1f}" r="7"/>)"
                     R"(<text class="callout" x="{:.1f}" y="{:.1f}" text-anchor="{}">first wrong</text>)",
                     x, y, leftwards ? x - 12 : x + 8, leftwards ? y + 4 : y - 10, leftwards ? "end" : "start");
}

}  // namespace

std::string render_chart(const Report& report) {
  const std::vector<Column> columns = chart_columns(report.tensors);
  const Scale scale = scale_of(report.tensors);
  std::string svg = R"(<svg id="chart" viewBox="0 0 1040 344" role="img" aria-label="Error of each tensor">)";
  svg += fmt::format(R"(<rect class="plot" x="{}" y="{}" width="{}" height="{}"/>)", kLeft, kTop, kRight - kLeft,
                     kBottom - kTop);
  svg += draw_axis(scale) + draw_thresholds(columns, scale) + draw_steps(report.tensors) + draw_phases(columns);
  svg += draw_errors(columns, scale) + draw_first_finding(report, scale) + "</svg>\n";
  svg += R"(<p class="legend"><span><i class="dot right"></i>error that passes</span>)"
         R"(<span><i class="dot wrong"></i>wrong</span><span><i class="bar limit"></i>limit</span>)"
         R"(<span><i class="noise"></i>rounding noise</span>)";
  std::set<Phase> phases;
  std::ranges::transform(report.tensors, std::inserter(phases, phases.end()), &TensorRow::phase);
  for (const Phase phase : phases) {
    svg += fmt::format(R"(<span><i class="{0}"></i>{0}</span>)", to_string(phase));
  }
  svg += "</p>\n<p class=\"caption\">Errors are relative to the norm of the reference's tensor.";
  if (columns.size() < report.tensors.size()) {
    svg += fmt::format(" Each point is the worst of up to {} neighbouring tensors; the table has them all.",
                       (report.tensors.size() + columns.size() - 1) / columns.size());
  }
  return svg + "</p>\n";
}

}  // namespace rankwise::report
