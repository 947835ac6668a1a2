#include "diagnose/diagnosis.hpp"
