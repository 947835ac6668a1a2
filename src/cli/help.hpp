#pragma once

#include <CLI/CLI.hpp>
#include <memory>
#include <string>
#include <utility>

// How --help is laid out. Later releases of CLI11 wrap a footer at 80 columns and earlier ones do not, so footers are
// written in lines that are no longer.
namespace rankwise::cli {

class HelpFormatter : public CLI::Formatter {
 public:
  /// `unparsed` ends the usage line. It names the words that CLI11 never sees.
  explicit HelpFormatter(std::string unparsed = "") : unparsed_(std::move(unparsed)) {}

  std::string make_usage(const CLI::App* app, std::string name) const override {
    std::string usage = "\nUsage: " + name + (app->get_parent() == nullptr ? " SUBCOMMAND" : "") + " [OPTIONS]";
    for (const CLI::Option* option : app->get_options()) {
      if (option->get_positional()) {
        usage += " " + make_option_usage(option);
      } else if (option->get_required()) {
        usage += " " + option->get_name() + " " + option->get_type_name();
      }
    }
    return usage + unparsed_ + "\n";
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_type_name().empty() ? "" : " " + option->get_type_name();
  }

  std::string make_option_desc(const CLI::Option* option) const override {
    const std::string value = option->get_default_str();
    return option->get_description() + (value.empty() ? "" : " (default: " + value + ")");
  }

 private:
  std::string unparsed_;
};

/// The help of a command that ends in a program and its arguments.
inline CLI::App* with_program_help(CLI::App* command, const std::string& footer) {
  command->formatter(std::make_shared<HelpFormatter>(" PROGRAM [ARGS...]"));
  return command->footer(
      "Options come before PROGRAM; all that follows it is the program's. A PROGRAM\n"
      "that ends in .py, or -m MODULE, runs under the Python that Rankwise is installed\n"
      "in. Anything else is executed.\n\n" +
      footer);
}

}  // namespace rankwise::cli
