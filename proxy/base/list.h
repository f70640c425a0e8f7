/* base/list.h: an intrusive, circular, doubly linked list. Heads and nodes have one type, and
 * both need list_init(). A node that is in no list is "empty". */
#pragma once
#include "base/util.h"

struct list {
    struct list *next, *prev;
};

#define list_for_each(node, head)                                                                  \
    for (struct list * (node) = (head)->next; (node) != (head); (node) = (node)->next)

/* The body may remove `node`, but no other. */
#define list_for_each_safe(node, head)                                                             \
    for (struct list * (node) = (head)->next, *node##_after = (node)->next; (node) != (head);      \
         (node) = node##_after, node##_after = (node)->next)

static inline void list_init(struct list *list)
{
    list->next = list;
    list->prev = list;
}

static inline bool list_is_empty(const struct list *list)
{
    return list->next == list;
}

static inline void list_append(struct list *head, struct list *node)
{
    node->prev = head->prev;
    node->next = head;
    head->prev->next = node;
    head->prev = node;
}

/* Idempotent. */
static inline void list_remove(struct list *node)
{
    node->prev->next = node->next;
    node->next->prev = node->prev;
    list_init(node);
}

/* Removes and returns the first node, or nullptr. */
static inline struct list *list_pop(struct list *head)
{
    struct list *node = head->next;
    if (node == head)
        return nullptr;
    head->next = node->next;
    node->next->prev = head;
    list_init(node);
    return node;
}

/* Moves every node of `from` to the end of `to`. */
static inline void list_splice(struct list *to, struct list *from)
{
    if (list_is_empty(from))
        return;
    from->next->prev = to->prev;
    to->prev->next = from->next;
    from->prev->next = to;
    to->prev = from->prev;
    list_init(from);
}
