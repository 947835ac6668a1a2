#pragma once

#include "blame/story.hpp"
#include "launch/job.hpp"

namespace rankwise {

/// What a rank's exit and the end of its output tell.
RankStory story_of(const RankExit& exit);

JobStory story_of(const JobResult& result);

}  // namespace rankwise
