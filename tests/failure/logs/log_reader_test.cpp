#include "failure/logs/input/log_reader.hpp"

#include <gmock/gmock.h>
#include <zlib.h>

#include <random>

#include "base/error.hpp"
#include "failure/logs/input/line_splitter.hpp"
#include "failure/logs/recorded_lines.hpp"

namespace rankwise::failure {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;
using testing::ThrowsMessage;
using Lines = std::vector<std::string>;

Lines lines_of(const std::string& bytes) { return record_lines(bytes).logs.at(0).lines; }

std::string gzip(std::string text) {
  z_stream zlib{};
  deflateInit2(&zlib, 1, Z_DEFLATED, MAX_WBITS + 16, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&zlib, text.size()), '\0');
  zlib.next_in = reinterpret_cast<Bytef*>(text.data());
  zlib.avail_in = static_cast<uInt>(text.size());
  zlib.next_out = reinterpret_cast<Bytef*>(packed.data());
  zlib.avail_out = static_cast<uInt>(packed.size());
  deflate(&zlib, Z_FINISH);
  packed.resize(zlib.total_out);
  deflateEnd(&zlib);
  return packed;
}

template <typename Unit>
std::string bytes_of(const std::basic_string<Unit>& text, bool big_endian) {
  std::string bytes;
  for (const Unit unit : text) {
    for (size_t i = 0; i < sizeof(Unit); ++i) {
      bytes += static_cast<char>(unit >> (8 * (big_endian ? sizeof(Unit) - 1 - i : i)));
    }
  }
  return bytes;
}

std::string random_bytes(size_t count) {
  std::mt19937 random(1);
  std::string bytes(count, '\0');
  std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
  return bytes;
}

std::string numbered_lines(int count) {
  std::string text;
  for (int i = 0; i < count; ++i) {
    text += "this is what step " + std::to_string(i) + " printed\n";
  }
  return text;
}

TEST(LogReader, NumbersLinesAndKeepsBlankOnesAndIndentation) {
  for (const char* text : {"a  \n\n  b\n", "a\r\n\r\n  b\r\n", "a\r\r\n\r\r\n  b\r\r\n", "a\r\r  b\r"}) {
    const RecordedLines::Log log = record_lines(text).logs.at(0);
    EXPECT_THAT(log.lines, ElementsAre("a", "", "  b"));
    EXPECT_THAT(log.numbers, ElementsAre(1, 2, 3));
    EXPECT_FALSE(log.cut_off);
  }
}

TEST(LogReader, SaysWhenTheLastLineIsUnfinished) {
  const RecordedLines::Log log = record_lines("a\nRuntimeErr").logs.at(0);
  EXPECT_THAT(log.lines, ElementsAre("a", "RuntimeErr"));
  EXPECT_TRUE(log.cut_off);
  EXPECT_FALSE(record_lines("a\n\x1b[0m").logs.at(0).cut_off);
}

TEST(LogReader, DropsColoursHoweverTheEscapeWasKept) {
  for (const std::string escape : {"\x1b", "\\x1b", "\\033", "\\u001b", "\\e", "^[", "#x1B", "#033", "�", "␛", ""}) {
    EXPECT_THAT(lines_of(escape + "[1;31mE   Error" + escape + "[0m: x[1]\n"), ElementsAre("E   Error: x[1]"))
        << escape;
  }
}

TEST(LogReader, DropsOtherSequencesAndKeepsTheirText) {
  EXPECT_THAT(lines_of("\x1b]0;title\aa\x1b]8;;file:///x\x1b\\b\x1b]8;;\x1b\\\x1b(B\x1b[?25l\x1b[2Kc\n"
                       "\x1b[8mha:////4N+x==\x1b[0md\n"
                       "\x1b_bk;t=1700000000\ae\n"
                       "\x1b]Error: never closed\n"),
              ElementsAre("abc", "d", "e", "Error: never closed"));
}

TEST(LogReader, LeavesTextThatOnlyResemblesColours) {
  for (const std::string line : {"test_size[1m] took [10ms]", "test_wait[0m] FAILED", "table[3m] = b[1K]", "   ^^^[0]",
                                 "100%|", "disk 90%|full [rank0]: error", "<stdin>:1: café 日本 😀"}) {
    EXPECT_THAT(lines_of(line + "\n"), ElementsAre(line));
  }
}

TEST(LogReader, DropsControlCharactersAndInvalidBytes) {
  EXPECT_THAT(lines_of("\xff\xfe[rank1]: Runtime\xc0\x80\a\bError\u202e\u009b\x7f: \xed\xa0\x80went wrong \xe2\x96\n"),
              ElementsAre("[rank1]: RuntimeError: went wrong"));
}

TEST(LogReader, UndoesWhatEditorsPutIn) {
  EXPECT_THAT(lines_of("\ufeff\u00a0\u00a0File\t“a.py”\u200b\n\ufeffcaf\xe9 is\xa0ok\n"),
              ElementsAre("  File \"a.py\"", "café is ok"));
}

TEST(LogReader, SkipsHoles) {
  const std::string hole(300'001, '\0');
  EXPECT_THAT(lines_of(hole + "the first line\nb" + hole + "c\n" + hole), ElementsAre("the first line", "bc"));
}

TEST(LogReader, KeepsWhatInterruptsABarAndWhatABarOverwrites) {
  const std::string bar = "\r 50%|██▌  | 5/10 [00:01<00:01, 4.0it/s, loss=[1, 2]]";
  const RecordedLines::Log log =
      record_lines("a\n" + bar + bar + "Traceback:\nError: b" + bar + "\n\r5it [00:01, 4.0it/s]c\rd\n").logs.at(0);
  EXPECT_THAT(log.lines, ElementsAre("a", "Traceback:", "Error: b", "c", "d"));
  EXPECT_THAT(log.numbers, ElementsAre(1, 2, 3, 4, 4));
}

TEST(LogReader, GivesABarsTitleOnceAndItsLabelsToWhatFollows) {
  const std::string bar = "\rEpoch 1:  50%|##  | 5/10 [00:01<00:01, 4.0it/s]";
  EXPECT_THAT(lines_of("3: " + bar + bar + "Traceback:\n3: " + bar + "[rank2]: b\n3:\r\n"),
              ElementsAre(StartsWith("3: Epoch 1:"), "3: Traceback:", "[rank2]: b", "3:"));
}

TEST(LogReader, KeepsBothEndsOfALongLine) {
  const Lines lines = lines_of("[rank1]: " + std::string(1'000'000, 'x') + "Error: b\nc\n");
  ASSERT_THAT(lines, ElementsAre(StartsWith("[rank1]: x"), "c"));
  EXPECT_THAT(lines[0], EndsWith("xError: b"));
  EXPECT_LT(lines[0].size(), LineSplitter::kLongestLine + 10);
}

TEST(LogReader, GivesTheSameLinesForPiecesOfAnySize) {
  const std::string text = "a\r\n\x1b[31mé\x1b[0m\n\n1: \r 5%|▌| 1/20 [00:01<00:19, 1.0it/s]b\r\n2:\r\n3:\n" +
                           std::string(40'000, 'x') + "c\nd";
  const RecordedLines::Log whole = record_lines(text).logs.at(0);
  for (const size_t size : {1, 2, 3, 17, 4096}) {
    RecordedLines recorded;
    recorded.begin({});
    LineSplitter lines(recorded);
    for (size_t at = 0; at < text.size(); at += size) {
      lines.feed(std::string_view(text).substr(at, size));
    }
    EXPECT_TRUE(lines.finish());
    EXPECT_EQ(recorded.logs[0].lines, whole.lines);
    EXPECT_EQ(recorded.logs[0].numbers, whole.numbers);
  }
}

TEST(LogReader, ReadsWideTextWithOrWithoutAMark) {
  for (const bool big_endian : {false, true}) {
    for (const std::string& bytes :
         {bytes_of(u"\ufeffError: é 😀\r\nb\r\n"s, big_endian), bytes_of(u"Error: é 😀\nb\n"s, big_endian),
          bytes_of(u"Error: é \xd800😀\xdc00\nb\n"s, big_endian) + "x",
          bytes_of(U"\ufeffError: é 😀\nb\n"s, big_endian)}) {
      EXPECT_THAT(lines_of(bytes), ElementsAre("Error: é 😀", "b"));
      EXPECT_THAT(lines_of(gzip(bytes)), ElementsAre("Error: é 😀", "b"));
    }
  }
}

TEST(LogReader, ReadsEveryGzipMemberAndWhatFollows) {
  const std::string text = numbered_lines(10'000);
  const RecordedLines recorded = record_lines(gzip(text + "a") + gzip("") + gzip("b\n") + "c\n");
  EXPECT_EQ(recorded.logs.at(0).lines, lines_of(text + "ab\nc\n"));
  EXPECT_FALSE(recorded.logs.at(0).cut_off);
  EXPECT_THAT(recorded.notes, IsEmpty());
}

TEST(LogReader, KeepsTheIntactPartOfDamagedGzip) {
  const std::string packed = gzip(numbered_lines(1000));
  std::string wrong_sum = packed;
  wrong_sum[packed.size() - 6] ^= 1;
  for (const auto& [bytes, cause] :
       {std::pair{packed.substr(0, packed.size() / 2), "cut off"}, {wrong_sum, "damaged"}}) {
    const RecordedLines recorded = record_lines(bytes);
    EXPECT_EQ(recorded.logs.at(0).lines.at(300), "this is what step 300 printed");
    EXPECT_TRUE(recorded.logs.at(0).cut_off);
    EXPECT_THAT(recorded.notes, ElementsAre(HasSubstr(cause)));
  }
}

TEST(LogReader, ReadsALogWithGarbageInIt) {
  EXPECT_EQ(lines_of(random_bytes(20'000) + "\n" + numbered_lines(100)).back(), "this is what step 99 printed");
}

TEST(LogReader, NamesWhatIsNotALog) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "job.log is empty"},
      {"\xef\xbb\xbf \r\n", "job.log is empty"},
      {std::string(200'000, '\0'), "job.log is empty"},
      {gzip(""), "job.log is empty"},
      {gzip("a\n").substr(0, 5), "gzip data is cut off"},
      {"PK\x03\x04\x14", "zip archive"},
      {"\x28\xb5\x2f\xfd", "zstd -dc"},
      {"\xfd\x37zXZ", "xz -dc"},
      {"BZh91AY&SY", "bzip2 -dc"},
      {"\177ELF\x02", "executable"},
      {gzip(std::string(257, 'a') + "ustar\0"s), "tar archive"},
      {random_bytes(5000), "job.log is binary data"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT([&] { record_lines(test.first); }, ThrowsMessage<base::Error>(HasSubstr(test.second)));
  }
}

}  // namespace
}  // namespace rankwise::failure
