project('consumer', 'cpp', default_options: ['cpp_std=c++17'])

gradsync = dependency('gradsync')  # installed, or else subprojects/gradsync.wrap
executable('train', 'train.cpp', dependencies: gradsync)
