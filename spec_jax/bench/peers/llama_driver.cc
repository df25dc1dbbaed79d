// Greedy T5 decoding through libllama: a line of prompt ids in, a line of new ids out.
// Arguments: model.gguf threads max_new_tokens end_token longest_prompt
#include <algorithm>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "llama.h"

int main(int, char** argv) {
  const int threads = std::stoi(argv[2]), limit = std::stoi(argv[3]), end = std::stoi(argv[4]);
  llama_log_set([](ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
  }, nullptr);
  ggml_backend_load_all();
  llama_model_params loading = llama_model_default_params();
  loading.use_mmap = false;  // A mapped file's pages can be evicted between turns.
  llama_model* model = llama_model_load_from_file(argv[1], loading);
  if (!model) return 1;
  llama_context_params running = llama_context_default_params();
  running.n_threads = running.n_threads_batch = threads;
  running.n_ctx = running.n_batch = running.n_ubatch = std::max(std::stoi(argv[5]), limit + 1);
  llama_context* context = llama_init_from_model(model, running);
  if (!context) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

  for (std::string line; std::getline(std::cin, line); std::cout << std::endl) {
    std::istringstream words(line);
    std::vector<llama_token> prompt(std::istream_iterator<llama_token>(words), {});
    llama_memory_clear(llama_get_memory(context), false);
    if (llama_encode(context, llama_batch_get_one(prompt.data(), prompt.size()))) return 1;
    llama_token token = llama_model_decoder_start_token(model);
    for (int count = 0; count < limit && token != end; ++count) {
      if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
      const float* logits = llama_get_logits_ith(context, -1);
      token = std::max_element(logits, logits + vocabulary) - logits;
      std::cout << token << ' ';
    }
  }
}
