# Which nvcc will do, and which cards each kernel is compiled for.

function(paddle_tune_check_nvcc path version)
  if(version VERSION_LESS 12.6)
    message(FATAL_ERROR "paddle_tune needs CUDA 12.6 or newer, but ${path} is ${version}. Name a "
                        "newer nvcc in CUDACXX, or set PADDLE_TUNE_CUDA=OFF for a CPU-only build.")
  endif()
endfunction()

# Sets `result` to the compute capabilities that `setting` names, such as "89;90", or to "" for all.
function(paddle_tune_cuda_archs setting result)
  string(TOLOWER "${setting}" text)
  if(text STREQUAL "all")
    set(${result} "" PARENT_SCOPE)
    return()
  endif()
  if(text STREQUAL "native")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE text RESULT_VARIABLE status ERROR_QUIET)
    if(NOT status EQUAL 0)
      set(text "")
    endif()
    string(REGEX MATCHALL "(8\\.9|9\\.0|1[0-9]\\.[0-9])" text "${text}")
    if(NOT text)
      message(FATAL_ERROR "PADDLE_TUNE_CUDA_ARCHS is native, but nvidia-smi shows no GPU of sm_89 "
                          "or newer. Set it to the card's number, such as 90, or to all.")
    endif()
  endif()
  string(REPLACE "." "" text "${text}")
  string(REGEX MATCHALL "[^,; ]+" archs "${text}")
  if(NOT "${archs};" MATCHES "^((89|90|1[0-9][0-9]);)+$")
    message(FATAL_ERROR "PADDLE_TUNE_CUDA_ARCHS is '${setting}'; set it to all, native, or "
                        "compute capabilities from 89 on, such as 90 or 89,90")
  endif()
  list(REMOVE_DUPLICATES archs)
  list(SORT archs COMPARE NATURAL)
  set(${result} ${archs} PARENT_SCOPE)
endfunction()

# Sets `result` to nvcc's options for one .cu file.
function(paddle_tune_cuda_targets source archs result)
  if(source MATCHES "/sm90/")
    set(options -gencode=arch=compute_90a,code=sm_90a)
    if(archs AND NOT 90 IN_LIST archs)
      # The host code still links against these kernels, so they keep their stubs and get no code.
      list(APPEND options -fdevice-syntax-only)
    endif()
  elseif(NOT archs)
    set(options -gencode=arch=compute_89,code=sm_89 -gencode=arch=compute_90,code=sm_90
                -gencode=arch=compute_90,code=compute_90)
  else()
    set(options ${archs})
    list(TRANSFORM options REPLACE "^89$" "-gencode=arch=compute_89,code=sm_89")
    list(TRANSFORM options PREPEND "-gencode=arch=compute_90,code=sm_" REGEX "^[0-9]")
  endif()
  set(${result} ${options} PARENT_SCOPE)
endfunction()
