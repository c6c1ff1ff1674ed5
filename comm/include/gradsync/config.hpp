#pragma once

#include <gradsync/config.h>
