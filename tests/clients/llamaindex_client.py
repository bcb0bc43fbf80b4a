"""LlamaIndex against OPENAI_BASE_URL, with OPENAI_API_KEY, MODEL, EMBEDDER and RERANKER."""

import os
from itertools import product

from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.jinaai_rerank import JinaRerank

URL, KEY = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
PORTS = ["Brest", "Cork", "Bergen", "Porto", "Gdansk", "Split"]
FACTS = [
    "The lighthouse of {port} is {number} metres tall.",
    "The harbour of {port} has {number} cranes.",
    "The ferry from {port} carries {number} cars.",
    "The fish market of {port} has {number} stalls.",
    "The pilots of {port} own {number} boats.",
]
texts = [
    fact.format(port=port, number=40 + index)
    for index, (port, fact) in enumerate(product(PORTS, FACTS))
]
assert len(texts) == 30

embedder = OpenAILikeEmbedding(model_name=os.environ["EMBEDDER"], api_base=URL, api_key=KEY)
reranker = JinaRerank(model=os.environ["RERANKER"], base_url=URL, api_key=KEY, top_n=1)
llm = OpenAILike(
    model=os.environ["MODEL"], api_base=URL, api_key=KEY, is_chat_model=True, temperature=0
)
index = VectorStoreIndex.from_documents([Document(text=it) for it in texts], embed_model=embedder)
engine = index.as_query_engine(llm=llm, similarity_top_k=8, node_postprocessors=[reranker])
answer = engine.query("How many cranes does the harbour of Bergen have?")
assert [node.text for node in answer.source_nodes] == ["The harbour of Bergen has 51 cranes."]
assert "51" in str(answer), answer
print("ok: LlamaIndex indexes, retrieves, reranks and answers")
