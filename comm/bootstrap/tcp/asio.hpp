// Asio, under a namespace of its own, so that a program that links gradsync statically may use another version.
#pragma once

#define asio gradsync_asio  // NOLINT(readability-identifier-naming)
#include <asio/connect.hpp>
#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/ip/udp.hpp>
#include <asio/post.hpp>
#include <asio/read.hpp>
#include <asio/steady_timer.hpp>
#include <asio/write.hpp>
