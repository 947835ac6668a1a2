#include "process/package_file.hpp"

#include "base/error.hpp"

namespace rankwise::process {

namespace fs = std::filesystem;

// Every installation scheme puts packages in one of these places near `bin`. An editable install leaves them in the
// source tree, and a build that is not installed has its modules beside the program.
fs::path package_file(const fs::path& relative) {
  const fs::path bin = fs::read_symlink("/proc/self/exe").parent_path();
  const fs::path prefix = bin.parent_path();
  std::error_code absent;
  for (const fs::path& package :
       {bin, prefix / kOwnPackages / "rankwise", prefix / "lib" / RANKWISE_PYTHON_NAME / "site-packages/rankwise",
        prefix / "lib64" / RANKWISE_PYTHON_NAME / "site-packages/rankwise",
        prefix / "lib" / RANKWISE_PYTHON_NAME / "dist-packages/rankwise", prefix / "rankwise",
        fs::path(RANKWISE_SOURCE_PACKAGE)}) {
    if (fs::exists(package / relative, absent)) {
      return package / relative;
    }
  }
  throw base::Error("cannot find " + relative.string() + " of Rankwise's Python package under " + prefix.string() +
                    "; install Rankwise again");
}

}  // namespace rankwise::process
